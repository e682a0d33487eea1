"""A mismatch costs no payload memory."""

import json

from programs import program, run


def test_a_wrong_rename_is_reported_before_the_target_is_allocated(tmp_path):
    size = 16 << 30
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with open(path := tmp_path / "sparse.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    (policy := tmp_path / "wrong.yaml").write_text("rules: [rename: {from: w, to: v}]")
    load = [program("shardwright"), "load", path, "--like", path, "--policy", policy]
    assert "1 missing, 1 unexpected" in run("prlimit", f"--as={2 << 30}", *load, status=2).stderr
