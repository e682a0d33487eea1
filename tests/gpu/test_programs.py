"""The command, the trainer and failures that end a job, on GPUs. It needs no package, so that it
also runs from a bundle. As a script it takes emulated GPUs."""

import json
import os
import re
import tempfile
import unittest
from pathlib import Path

from machine import Machine
from programs import program, run


class Programs(unittest.TestCase):
    machine = None

    def setUp(self):
        self.machine = self.machine or Machine(emulated=True)
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def train(self, name, steps, device, ranks, **options):
        arguments = ["--checkpoint", self.folder / name, "--steps", steps, "--device", device]
        return self.machine.run("shardwright-train", *arguments, ranks=ranks, **options)

    def test_the_trainer_resumes_on_gpus_and_learns_what_the_host_does(self):
        losses = {}
        for device in ("cpu", "cuda"):
            logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL"}
            first = self.train(device, 10, device, 2, env=logging)
            self.assertEqual("AllReduce" in first.stdout + first.stderr, device == "cuda")
            second = self.train(device, 25, device, 3).stdout
            self.assertIn("resumed at step 10 on 3 ranks", second)
            losses[device] = float(re.search(r"step +25 +loss (\S+)", second)[1])
        self.assertAlmostEqual(losses["cuda"], losses["cpu"], delta=1e-4)

    def test_a_memory_profile_sees_device_tensors_and_the_pinned_pool(self):
        self.train("small", 1, "cpu", None)
        report = self.folder / "report"
        load = ["load", self.folder / "small", "--device", "cuda", "--profile-memory", report]
        self.machine.run("shardwright", *load)
        [rank] = json.loads((report / "summary.json").read_text())["ranks"]
        stacks = (report / "peak-memory.folded").read_text()
        pinned = sum(map(int, re.findall(r"\[pinned pool\] (\d+)", stacks)))
        self.assertGreater(pinned, 0)
        # Each slab has as much on the GPU, where the tensors are too.
        self.assertGreater(rank["peak_device"], pinned)
        self.assertNotIn("[device memory]", stacks)

    def test_load_reports_its_transport(self):
        self.train("small", 1, "cuda", None)
        load = ["shardwright", "load", self.folder / "small", "--device", "cuda", "--json"]
        one_gpu = {"SHARDWRIGHT_EMULATED_GPUS": "1", "CUDA_VISIBLE_DEVICES": self.first_gpu()}
        cases = [
            ("direct", [], {}),
            ("shared", ["nccl"], {}),
            ("shared", ["mpi"], {"env": one_gpu, "force_nccl": False}),
        ]
        for read, transports, options in cases:
            done = self.machine.run(*load, "--read", read, ranks=2, **options)
            report = json.loads(done.stdout[done.stdout.index("{") :])
            self.assertEqual((report["read"], report["transports"]), (read, transports))

    @staticmethod
    def first_gpu():
        return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    def test_asking_for_a_gpu_where_there_is_none(self):
        hidden = {"SHARDWRIGHT_EMULATED_GPUS": "0", "CUDA_VISIBLE_DEVICES": ""}
        done = self.train("none", 1, "cuda", 2, env=hidden, status=2)
        self.assertIn("there is no GPU to use: no CUDA-capable device", done.stderr)
        # Without the emulation, on a machine that may have no driver.
        self.train("small", 1, "cpu", None)
        load = [program("shardwright"), "load", self.folder / "small", "--device", "cuda"]
        done = run(*load, env=hidden, status=2)
        self.assertRegex(done.stderr, "there is no GPU to use: .*(NVIDIA driver|no CUDA-capable)")

    def test_the_benchmark_runs_and_refuses_wrong_bytes(self):
        request = {"tensors": [["w", [300, 500]]], "runs": 1, "read": "shared"}
        path = str(self.folder / "native")
        crc = self.machine.ask("write", paths=[path], **request)["crc"]
        self.assertEqual(
            len(self.machine.ask("load", 2, path=path, crc=crc, **request)["seconds"]), 1
        )
        with self.assertRaisesRegex(AssertionError, "wrong bytes"):
            self.machine.ask("load", path=path, crc=crc ^ 1, **request)

    def run_suite(self, names, **options):
        done = self.machine.run("gpu_tests", f"--gtest_filter={names}", ranks=2, **options)
        self.assertRegex(done.stdout, r"\[  PASSED  \] [1-9]")

    def test_the_host_does_the_work_of_a_kernel_that_cannot_be_loaded(self):
        # NCCL's kernels would not load either, so the ranks share a GPU and do without them.
        env = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
        env |= {"SHARDWRIGHT_EMULATED_GPUS": "1", "CUDA_VISIBLE_DEVICES": self.first_gpu()}
        report = self.machine.run("shardwright", "doctor", env=env).stdout
        self.assertIn("the driver cannot load it", report)
        self.run_suite("DeviceTensors.*", env=env, force_nccl=False)

    def test_nccl_that_is_told_to_block(self):
        self.run_suite("ThroughNccl.*-*ReadError*", env={"NCCL_COMM_BLOCKING": "1"})

    def test_a_new_nccl(self):
        if not self.machine.emulated:
            self.skipTest("needs the emulation")
        names = "ThroughNccl.*:Nccl*-*LargeMessages*:*CannotBeAborted*"
        self.run_suite(names, env={"SHARDWRIGHT_EMULATED_NCCL": "22809"})

    def end_of_job(self, test):
        only = ["--gtest_also_run_disabled_tests", f"--gtest_filter=EndsTheJob.DISABLED_{test}"]
        return self.machine.run("gpu_tests", *only, ranks=2, status=2).stderr

    def test_a_transfer_that_never_ends_meets_the_deadline(self):
        if not self.machine.emulated:
            self.skipTest("needs the emulation")
        self.assertIn(
            "no progress for 0.5 s while summing", self.end_of_job("ATransferThatNeverEnds")
        )

    def test_a_communicator_that_cannot_be_aborted_ends_the_job(self):
        errors = self.end_of_job("ACommunicatorThatCannotBeAborted")
        self.assertIn("cannot be aborted", errors)
        self.assertIn("rank 1 stays away", errors)


if __name__ == "__main__":
    unittest.main()
