"""The benchmark works, on small workloads. No time is judged here."""

import math
import shutil
from xml.etree import ElementTree

import pytest

import bench
import bucket_servers
import computed
import loads
import python_loads
import read_modes
import resumes
import shapes
import workloads
from hosts import NoNamespacesError

SMALL = ["--scale", "64", "--rounds", "1"]
needs_minio = pytest.mark.skipif("minio" not in bucket_servers.KINDS, reason="there is no MinIO")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("bench")


def cells_of(output, name):
    """The cells of the lines that start with `name`, through all the tables."""
    lines = [line.split("|")[1:-1] for line in output.splitlines() if line.startswith(f"| {name} ")]
    return [[cell.strip() for cell in line[1:]] for line in lines]


def test_the_full_workloads_have_the_documented_sizes():
    dense = shapes.dense_shapes(1)
    assert len(dense) == 146
    assert sum(map(math.prod, dense.values())) == 1_235_814_400
    assert len(shapes.many_shapes(1)) == 12_288


def test_the_rows_load_the_right_bytes(scratch, capsys):
    rows = ["dense-*s", "many-dcp-rows", "*e-dcp-r*-4"]
    bench.main([str(scratch), *SMALL, "--no-peers", "--rows", *rows])
    output = capsys.readouterr().out
    for row in loads.ROWS[:8]:
        _, costs = cells_of(output, row.name)
        assert float(costs[0]) >= 1
    [modes] = cells_of(output, read_modes.ROWS[0].name)
    assert float(modes[-3]) > 3 > 1.05 > float(modes[-2])


def test_the_rows_that_compute_agree_with_pytorch_and_peft(scratch, capsys):
    bench.main([str(scratch), *SMALL, "--rows", "*-dequantize", "*-merge", "*-average"])
    output = capsys.readouterr().out
    for name, row in computed.ROWS.items():
        [cells] = cells_of(output, name)
        assert all(cells) == (row.workload == "dense")


def test_the_peers_load_the_same_bytes(scratch, capsys):
    bench.main([str(scratch), *SMALL, "--rows", "dense-safetensors-columns", "dense-dcp-columns"])
    output = capsys.readouterr().out
    assert "`dcp.load`" in cells_of(output, "dense-dcp-columns")[0][3]
    assert cells_of(output, "dense-safetensors-columns")[0][3].count("`") == 2 * 4
    assert cells_of(output, "dense-dcp-rows") == []


def test_the_summary_has_loads_into_new_memory_and_its_chart_has_the_same_jobs(scratch, capsys):
    rows = ["user-dense-meta", "user-dense-read", "user-many-dcp"]
    bench.main([str(scratch), *SMALL, "--rows", *rows, "--chart", str(scratch / "c")])
    output = capsys.readouterr().out
    drawn = list(ElementTree.parse(scratch / "c").getroot().itertext())
    for job in [*(python_loads.ROWS[row].job for row in rows), "*many* DCP, from C++"]:
        [cells] = cells_of(output, f"{job} |")
        assert all(cells)
        assert job.replace("*", "").replace("`", "") in drawn
    contenders = [cells[0] for cells in cells_of(output, "user-dense-meta")]
    assert contenders == ["`sw.load, touched`", "`sw.load`", "`get_slice`", "`torch.load`"]


def test_both_sides_resume_what_was_saved_and_anything_else_stops_the_benchmark(scratch, capsys):
    arguments = [str(scratch), *SMALL, "--rows", "user-resume-experts"]
    bench.main(arguments)
    [cells] = cells_of(capsys.readouterr().out, resumes.ROWS["user-resume-experts"].job)
    assert all(cells)
    (scratch / "many-64" / "training.json").write_text("[1, 2]")
    with pytest.raises(RuntimeError, match="resumed with the wrong bytes"):
        bench.main(arguments)


def test_a_training_runs_beside_each_kind_of_asynchronous_save(scratch, capsys):
    bench.main([str(scratch), *SMALL, "--rows", "user-dense-training"])
    bench.main([str(scratch), *SMALL, "--rows", "user-many-stall", "--no-peers"])
    output = capsys.readouterr().out
    assert [float(cells[3]) > 0 for cells in cells_of(output, "user-dense-training")] == [True] * 3
    assert len(cells_of(output, "*many*, stall of")) == 2


def test_the_conversions_give_the_same_tensors(scratch, capsys):
    bench.main([str(scratch), *SMALL, "--rows", "[dt]*-to-torch"])
    output = capsys.readouterr().out
    assert all(cells_of(output, "dense-dcp-to-torch")[0])
    assert int(cells_of(output, "tenfold-dcp-to-torch")[0][-2]) > 0


def test_the_saves_hold_the_same_tensors(scratch, capsys):
    bench.main([str(scratch), *SMALL, "--rows", "dense-async-stall"])
    bench.main([str(scratch), *SMALL, "--rows", "dense-save", "--no-peers"])
    output = capsys.readouterr().out
    assert all(cells_of(output, "dense-async-stall")[0])
    assert float(cells_of(output, "dense-save")[0][-1]) > 0


def test_a_wrong_byte_stops_the_benchmark(scratch, tmp_path):
    workloads.Workload("dense", 64, scratch).checkpoint("safetensors")
    shutil.copytree(scratch / "dense-64", tmp_path / "dense-64")
    file = tmp_path / "dense-64" / "safetensors"
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    with pytest.raises(RuntimeError, match="Shardwright loaded the wrong bytes"):
        bench.main([str(tmp_path), *SMALL, "--no-peers", "--rows", "dense-safetensors-rows"])


def test_the_profiled_load_is_seen_by_its_profile(scratch, capsys):
    bench.main([str(scratch), *SMALL, "--rows", "dense-dcp-profiled"])
    assert float(cells_of(capsys.readouterr().out, "dense-dcp-profiled")[0][-1]) > 0


def test_the_variations_load_what_pytorch_makes_of_the_tensors(scratch, capsys):
    bench.main([str(scratch), *SMALL, "--rows", "*-native-[ft]*", "*bfloat16", "*native-c*-slow"])
    output = capsys.readouterr().out
    assert float(cells_of(output, "dense-native-fused")[0][3]) >= 1
    assert int(cells_of(output, "dense-native-columns-slow")[0][-1]) > 4


def test_slow_storage_delays_writes_as_well_as_reads(scratch, capsys):
    bench.main([str(scratch), *SMALL, "--rows", "*-convert-dcp-*", "*-verify-dcp-*"])
    output = capsys.readouterr().out
    [converted] = cells_of(output, "dense-convert-dcp-torch-slow")
    [verified] = cells_of(output, "dense-verify-dcp-slow")
    assert int(converted[-1]) > int(verified[-1]) > 4


@needs_minio
def test_the_peers_and_the_bare_transfers_move_the_right_bytes_through_the_proxy(scratch, capsys):
    rows = ["--rows", "bucket-dcp-replicated", "bucket-dcp-save"]
    bench.main([str(scratch), *SMALL, *rows, "--contenders", "s3*", "runai*", "bare:4"])
    output = capsys.readouterr().out
    loaded, saved = (
        {cells[0].strip("`"): float(cells[3]) for cells in cells_of(output, job)}
        for job in ("replicated", "save")
    )
    assert (len(loaded), len(saved)) == (7, 5)
    assert loaded["bare:4"] == 1 < 3.9 < loaded["runai"]
    assert all(0.95 < moved < 1.5 for moved in saved.values())


@needs_minio
def test_a_wrong_byte_in_a_bucket_stops_the_benchmark(scratch, tmp_path):
    assert workloads.Workload("medium", 64, scratch).manifest.exists()
    shutil.copytree(scratch / "medium-64", tmp_path / "medium-64")
    file = tmp_path / "medium-64" / "safetensors"
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    for row, who in (("bucket-dcp-columns", "runai"), ("bucket-dcp-save", "s3fs:1")):
        with pytest.raises(RuntimeError, match=f"{who} loaded the wrong bytes"):
            bench.main([str(tmp_path), *SMALL, "--rows", row, "--contenders", who])


@needs_minio
def test_shardwright_loads_from_a_bucket_and_saves_to_one(scratch, capsys):
    timed = ["bucket-dcp-columns", "bucket-safetensors-columns", "bucket-native-save"]
    rows = ["--rows", *timed, "bucket-memory-native-columns"]
    bench.main([str(scratch), *SMALL, "--no-peers", *rows])
    output = capsys.readouterr().out
    for row in timed:
        [cells] = cells_of(output, row)
        assert float(cells[1]) > 0.5
        assert float(cells[-2]) > 0
    [cells] = cells_of(output, "bucket-memory-native-columns")
    assert all(cells)


def test_a_mixture_of_experts_comes_from_its_folder_and_goes_back(scratch, capsys):
    bench.main([str(scratch), "--scale", "16", "--rounds", "1", "--rows", "hub-experts"])
    ours, *peers, export = cells_of(capsys.readouterr().out, "hub-experts")
    assert float(ours[4]) >= 1
    assert len(peers) == 3
    assert export[0] == "`sw.save`"


def test_the_trainer_runs_beside_busy_loops_and_leaves_nothing(tmp_path, capsys):
    bench.main([str(tmp_path), *SMALL, "--rows", "busy-4"])
    [cells] = cells_of(capsys.readouterr().out, "busy-4")
    assert cells[0] == "4"
    assert list(tmp_path.iterdir()) == []


def test_a_simulated_rank_opens_only_the_files_that_it_reads(scratch, capsys):
    bench.main([str(scratch), "--rows", "scale-405b-4096"])
    [cells] = cells_of(capsys.readouterr().out, "scale-405b-4096")
    assert cells[0] == "3,411"
    assert 0 < int(cells[-1]) < 20


def test_local_steps_are_resumed_with_the_right_bytes(scratch, capsys):
    try:
        bench.main([str(scratch), *SMALL, "--rows", "local-steps*"])
    except NoNamespacesError as error:
        pytest.skip(f"cannot make hosts of namespaces here: {error}")
    output = capsys.readouterr().out
    for name in ("local-steps", "local-steps-slow-disks"):
        *_, safe, _, resume = cells_of(output, f"{name} |")
        assert all(safe) and all(resume)
