import shutil

import pytest

from gemma4_ft import Inspector, convert_data
from gemma4_ft.format.options import Author
from gemma4_ft.report.charts import histogram
from tests.validate.records import chat, episode, write

MARKUP = "</pre></title><script>document.title='run'</script><img src=x><b id=injected>"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def open_page(browser, cli, tmp_path):
    def open_page(records, *flags):
        target = tmp_path / "page.html"
        assert cli("inspect", write(tmp_path / "a.jsonl", records), "--html", target, *flags).exit_code == 0
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(target.as_uri())
        assert requests == [target.as_uri()]
        return page

    return open_page


def test_a_finding_links_to_the_steps_of_its_record(open_page):
    rows = [episode(result=str(number)) for number in range(40)]
    page = open_page([*rows, chat("Is <turn|> a token?"), rows[30], chat(answer="")], "--model", "tiny")
    assert page.locator("#lengths rect").first.bounding_box()["height"] > 0
    assert page.locator("#tools td").all_inner_texts()[:3] == ["kiln", "41", "41"]
    shown = page.locator(".record:visible")
    assert shown.get_attribute("id") == "row-0"
    for code, row in (("duplicate-record", 41), ("empty-answer", 42), ("control-text-in-input", 40)):
        page.locator(".finding", has_text=code).get_by_role("link").click()
        assert shown.get_attribute("id") == f"row-{row}"
    assert shown.locator("u").all_inner_texts() == ["<turn|>"]
    assert shown.locator(".trained pre").all_inner_texts() == ["Yes.<turn|>"]


def test_data_cannot_inject_markup(open_page):
    page = open_page([episode({MARKUP: MARKUP}, result=MARKUP, name=MARKUP), {MARKUP: MARKUP}])
    assert page.locator("script, img, #injected").count() == 0
    assert MARKUP in page.locator(".record:visible").inner_text()


def test_the_page_fits_a_phone(open_page):
    page = open_page([episode(result="x" * 500)])
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_page_stays_small_for_large_data(cli, tmp_path):
    long = {"messages": chat("word " * 2000)["messages"] * 300}
    rows = [long, chat("<bos>" * 50_000), *[chat(f"{number} <bos>") for number in range(3000)]]
    cli("inspect", write(tmp_path / "a.jsonl", rows), "--html", tmp_path / "page.html", "--row", 2500)
    text = (tmp_path / "page.html").read_text("utf-8")
    assert len(text) < 200_000 and "The rest is left out" in text and 'id="row-2500"' in text


def test_the_page_replaces_an_earlier_page_and_nothing_else(cli, tmp_path):
    data, other = (write(tmp_path / name, [chat()]) for name in ("a.jsonl", "b.jsonl"))
    (mine := tmp_path / "mine.html").write_text("<!doctype html><title>Mine</title>")
    before = [path.read_bytes() for path in (data, other, mine)]
    assert [cli("inspect", data, "--html", path).exit_code for path in (data, other, mine, tmp_path)] == [2] * 4
    assert [path.read_bytes() for path in (data, other, mine)] == before
    for source in (data, other):
        assert cli("inspect", source, "--html", tmp_path / "page.html").exit_code == 0
        assert source.name in (tmp_path / "page.html").read_text()


def test_tokens_by_role_add_up_to_what_convert_trains(tmp_path):
    rows = [chat(), episode()]
    volume = Inspector(rows, "tiny").dataset().volume
    assert {author for author, trained in volume if trained} == {Author.ANSWER, Author.CALL}
    converted = convert_data(rows, tmp_path / "out", "tiny")
    assert sum(size for (_, trained), size in volume.items() if trained) == converted.counts["trained tokens"]


@pytest.mark.parametrize("counts", [{1: 1}, {7: 3, 40: 1}, {5: 10**6, 131_072: 1}])
def test_a_histogram_holds_every_record_within_its_axes(counts):
    (x, y), width, bins = histogram(counts, "tokens", "records")
    assert sum(count for _, count in bins) == sum(counts.values())
    assert all(x.low <= start and start + width <= x.high and count <= y.high for start, count in bins)
