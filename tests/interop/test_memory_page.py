"""The memory profile's page, in headless Chromium."""

import shutil
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import save_file
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from harness import shardwright
from profiles import summary_in
from programs import program, run

MARKUP = "</script><img src=x onerror=alert(1)>&amp;]]>;\x1b[31m\né"


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--window-size=1240,800",
    ):
        options.add_argument(argument)
    # Given no driver, Selenium would download one.
    driver = shutil.which("chromedriver")
    assert driver, "chromium-driver is not installed; tests/run installs it"
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Rank 0 loads two rows of 4 MiB and rank 1 the third; each has 2 MiB of the other tensor."""
    folder = tmp_path_factory.mktemp("page")
    save_file({MARKUP: torch.ones(3, 2**20), "plain": torch.ones(2, 2**19)}, folder / "model")
    shardwright("load", folder / "model", "--profile-memory", folder / "report", ranks=2)
    return folder / "report"


@pytest.fixture
def page(browser, report, tmp_path):
    browser.get(shutil.copy(report / "index.html", tmp_path / "alone.html").as_uri())
    yield browser
    assert browser.get_log("browser") == []


def find(page, selector):
    return page.find_element(By.CSS_SELECTOR, selector)


def frames(page, start):
    return page.find_elements(By.CSS_SELECTOR, f'#flame button[title^="{start}"]')


def test_a_click_zooms_in_and_another_out(page):
    whole = find(page, "#flame").size["width"]
    [plain] = frames(page, "tensor plain: 2.00 MiB")
    assert plain.size["width"] < whole / 4
    plain.click()
    assert frames(page, "tensor plain")[0].size["width"] == pytest.approx(whole, abs=1)
    assert frames(page, "tensor </script>") == []
    frames(page, "all")[0].click()
    assert frames(page, "tensor plain")[0].size["width"] < whole / 4


def test_the_reversed_graph_starts_from_what_was_allocated(page):
    find(page, "#reversed").click()
    [root], [plain] = frames(page, "all"), frames(page, "tensor plain")
    assert plain.location["y"] - root.location["y"] == 20


def test_a_rank_is_chosen_from_the_list_or_the_table(page):
    assert "8.00 MiB" in frames(page, "tensor </script>")[0].get_attribute("title")
    Select(find(page, "#rank")).select_by_visible_text("1")
    assert "4.00 MiB" in frames(page, "tensor </script>")[0].get_attribute("title")
    find(page, '#ranks [data-rank="0"]').click()
    assert "8.00 MiB" in frames(page, "tensor </script>")[0].get_attribute("title")


def test_a_name_with_markup_stays_text_everywhere(page, report):
    assert page.find_elements(By.TAG_NAME, "img") == []
    assert MARKUP in find(page, "#labels").get_attribute("textContent")
    assert summary_in(report)["ranks"][0]["peak_by_tensor"][0]["name"] == MARKUP
    escaped = MARKUP.replace("\x1b", r"\x1b").replace("\n", r"\n")
    for name in ("peak-memory.svg", "peak-memory-reversed.svg"):
        elements = list(ElementTree.parse(report / name).iter())
        tags = {element.tag.partition("}")[2] for element in elements}
        assert tags == {"svg", "g", "title", "rect", "text"}
        assert any(escaped in (element.text or "") for element in elements)
    stacks = (report / "peak-memory.folded").read_text().splitlines()
    last_frames = [stack.rpartition(" ")[0].split(";")[-1] for stack in stacks]
    assert "tensor " + escaped.replace(";", r"\x3b") in last_frames


def test_a_leak_comes_first_on_the_first_screen(browser, tmp_path):
    run(program("planted_memory"), "planted", tmp_path)
    browser.get((tmp_path / "index.html").as_uri())
    first = find(browser, "#verdict .finding")
    assert first.text.startswith("Growth: 4.00 MiB a step")
    assert "// leak" in first.text
    charts = find(browser, "#charts")
    assert first.location["y"] < charts.location["y"] < 500
    assert len(charts.find_elements(By.TAG_NAME, "svg")) == 2
    browser.find_element(By.XPATH, "//nav/button[.='Never touched']").click()
    assert "// mapping" in find(browser, "#lines").text
