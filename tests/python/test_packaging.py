"""Installs outside the checkout, in new environments. The ways that compile everything again
run only with SHARDWRIGHT_PACKAGING=all."""

import os
import re
import sys
import tarfile
import tempfile

import pytest
import torch

import shardwright as sw
from programs import BUILD, ROOT, run

on_demand = pytest.mark.skipif(
    os.environ.get("SHARDWRIGHT_PACKAGING") != "all", reason="on demand: .ci/full packaging"
)
UNOPTIMISED = {"SKBUILD_CMAKE_BUILD_TYPE": "None", "PYTHONPATH": ""}
RESUME = """
import importlib.resources, numpy, shardwright as sw
state = {"w": numpy.zeros(3, numpy.float32), "step": 0}
sw.load(state, "a.pt")
print(state["w"].tolist(), state["step"], (importlib.resources.files(sw) / "py.typed").is_file())
"""


@pytest.fixture
def folder(tmp_path):
    torch.save({"w": torch.arange(3.0), "step": 7}, tmp_path / "a.pt")
    return tmp_path


def install_and_resume(folder, requirement):
    run(sys.executable, "-m", "venv", folder / "venv")
    programs, how = folder / "venv/bin", {"env": UNOPTIMISED, "cwd": folder}
    run(programs / "pip", "install", "numpy", requirement, timeout=1800, **how)
    assert run(programs / "python", "-c", RESUME, **how).stdout == "[0.0, 1.0, 2.0] 7 True\n"
    run(programs / "shardwright", "convert", "a.pt", "b", ranks=2, **how)
    assert torch.equal(torch.load(folder / "a.pt")["w"], sw.read(folder / "b")["w"])


def build(folder, *options, env=UNOPTIMISED):
    command = sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, *options, ROOT
    run(*command, timeout=1800, env=env)


def test_from_a_wheel(folder):
    # Beside the tested build and with its flags, ccache has the objects already.
    names = "CMAKE_CXX_(?:COMPILER|COMPILER_LAUNCHER|FLAGS_RELEASE)|SHARDWRIGHT_WERROR"
    flags = re.findall(rf"^({names}):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)
    options = [f"-Ccmake.define.{name}={value}" for name, value in flags]
    with tempfile.TemporaryDirectory(prefix=f"{BUILD.name}-wheel-", dir=BUILD.parent) as beside:
        env = {"CCACHE_BASEDIR": beside, "PYTHONPATH": ""}
        build(folder, "--wheel", f"-Cbuild-dir={beside}", *options, env=env)
    install_and_resume(folder, next(folder.glob("*.whl")))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_the_sdist_has_every_file_of_the_product(folder):
    build(folder, "--sdist")
    with tarfile.open(next(folder.glob("*.tar.gz"))) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    tracked = run("git", "ls-files", "-z", ":!tests", ":!.ci", cwd=ROOT).stdout.split("\0")[:-1]
    assert "CMakeLists.txt" in tracked
    assert set(tracked) - packed == set()


@on_demand
def test_from_the_sdist(folder):
    build(folder, "--sdist")
    install_and_resume(folder, next(folder.glob("*.tar.gz")))


@on_demand
def test_from_a_git_url(folder):
    install_and_resume(folder, f"git+{ROOT.as_uri()}")


@on_demand
def test_a_cmake_project_through_fetch_content(folder):
    (folder / "CMakeLists.txt").write_text(f"""
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES CXX)
include(FetchContent)
FetchContent_Declare(shardwright GIT_REPOSITORY [[{ROOT}]] GIT_TAG HEAD)
FetchContent_MakeAvailable(shardwright)
add_executable(resume resume.cpp)
target_link_libraries(resume PRIVATE shardwright::shardwright)
""")
    (folder / "resume.cpp").write_text("""
#include <iostream>
#include <shardwright/shardwright.h>
namespace sw = shardwright;
int main() {
  const sw::Tensor w = sw::Tensor::zeros({3});
  sw::Dict state{{"w", w}, {"step", 0}};
  sw::load(state, "a.pt", {.group = sw::Group::world()});
  std::cout << reinterpret_cast<float*>(w.data())[2] + state["step"].as<std::int64_t>();
}
""")
    run("cmake", "-S", folder, "-B", folder / "build", "-G", "Ninja")
    run("cmake", "--build", folder / "build", "--target", "resume", timeout=1800)
    assert run(folder / "build/resume", ranks=2, cwd=folder).stdout == "99"
