"""A reader's jobs in the console, each done twice: finding, viewing, filtering and rating."""

import re

import pytest
from playwright.sync_api import expect

from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Volume
from tests.web.console_page import open_console
from tests.web.servers import READER_TOKEN, TOKEN, WEB_SETTINGS, WebNode, require_json

DUTCH = SyntheticStudy.from_name("dutch", patient_name="van der Berg^Pieter", accession="Ab12cD")
GERMAN = SyntheticStudy.from_name("german", patient_name="Müller^Jörg", date="20190822")
FILLER_COUNT = 55
SIMILAR = re.compile("/api/similar")


@pytest.fixture(scope="module")
def node(tmp_path_factory, lesions, petcts):
    """The first PET-CT also has a marked lesion."""
    petct, case = petcts[0], lesions[1]
    ct_images = [dataset for dataset in petct.datasets if dataset.Modality == "CT"]
    datasets = [dataset for member in [*lesions[:3], *petcts] for dataset in member.datasets]
    datasets.append(build_report(ct_images, petct.box, finding="Mass", site="Lung"))
    for study, site_name in ((DUTCH, "Lung"), (GERMAN, "Liver")):
        images = build_ct_series(case.ct, study)
        datasets += [*images, build_report(images, case.box, finding="Nodule", site=site_name)]
    one_slice = Volume(case.ct.voxels[:1, :8, :8], case.ct.affine)
    for number in range(FILLER_COUNT):
        datasets += build_ct_series(
            one_slice, SyntheticStudy.from_name(f"filler{number}", date="20010101")
        )
    extra_settings = 'methods = ["nodule", "comb", "hsm"]'
    node = WebNode(tmp_path_factory.mktemp("reading"), web=WEB_SETTINGS, more=extra_settings)
    with node, node.create_client(TOKEN) as http:
        node.send(datasets)
        node.wait_until_idle()
        for study, text in ((DUTCH, "Hamartoma"), (case.study, "Metastasis?")):
            require_json(http.put("/api/label", json={"study": study.uid, "text": text}))
        require_json(
            http.put("/api/label", json={"study": lesions[2].study.uid, "text": "Metastasis."})
        )
        yield node


@pytest.fixture
def console(browser, node):
    with open_console(browser, node) as console:
        yield console


def get_study(http, uid):
    return require_json(http.get(f"/api/studies/{uid}"))


def list_methods(console):
    options = console.page.get_by_label("Method").locator("option").all_inner_texts()
    return [text.partition(":")[0] for text in options[1:]]


def record_requests(page, pattern):
    urls = []
    page.on("request", lambda request: pattern.search(request.url) and urls.append(request.url))
    return urls


def test_studies_are_found_as_people_type_them(console, http):
    page, code = console.page, get_study(http, GERMAN.uid)["case_code"]
    page.goto("/#/")
    search_field, links = page.get_by_label("Find a study"), page.locator("tbody a")
    searches = [
        ("Pieter van der Berg", "van der Berg, Pieter"),
        ("muller", "Müller, Jörg"),
        ("aB12Cd", "van der Berg, Pieter"),
        (f"Case {code}", "Müller, Jörg"),
        ("hamartoma", "van der Berg, Pieter"),
        ("08/22/2019", "Müller, Jörg"),
    ]
    for text, name in searches * 2:
        search_field.fill(text)
        expect(links).to_have_text([name])


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"q": "berg, p"}, [DUTCH.uid]),
        ({"q": "Jorg Mueller"}, [GERMAN.uid]),
        ({"q": "22.8.2019"}, [GERMAN.uid]),
        ({"q": "2019/08/22", "date_from": "2019-01-01"}, [GERMAN.uid]),
        ({"q": "20190822", "date_to": "2019-01-01"}, []),
        ({"q": "syn-DUTCH"}, [DUTCH.uid]),
        ({"q": "nodule", "date_to": "2020-01-01"}, [GERMAN.uid]),
    ],
)
def test_other_spellings_find_the_same_studies(http, query, expected):
    studies = require_json(http.get("/api/studies", params=query))["studies"]
    assert [row["study"] for row in studies] == expected


@pytest.mark.parametrize("text", ["*", "?", "\\", "a\\b", "[", "=^", "é" * 500, "\0", "99/99/2019"])
def test_any_text_can_be_searched_for(http, text):
    assert "studies" in require_json(http.get("/api/studies", params={"q": text}))


def test_a_typed_date_makes_one_search(console, lesions):
    page = console.page
    page.goto("/#/")
    expect(page.locator("tbody tr")).to_have_count(50)
    urls = record_requests(page, re.compile(r"/api/(studies\?|similar)"))
    for name, digits in (("From", "08222019"), ("To", "08222019")):
        with page.expect_response(re.compile(f"date_{name.lower()}=2019-08-22")):
            page.get_by_label(name, exact=True).press_sequentially(digits, delay=30)
    expect(page.locator("tbody a")).to_have_text(["Müller, Jörg"])
    assert len(urls) == 2

    console.open_study(lesions[0].study.uid)
    console.get_button("Filters").click()
    urls.clear()
    with console.expect_answer():
        page.get_by_label("Study date, from").press_sequentially("01012022", delay=30)
    page.get_by_label("Study date, to").press_sequentially("01012020", delay=30)
    expect(page.get_by_text("The date range ends before it starts.")).to_be_visible()
    assert len(urls) == 2
    console.expect_failed_request(400)
    with console.expect_answer():
        page.locator(".results").get_by_role("button", name="Clear filters").click()
    assert console.query.pixel_counts["grey"] > 10


def test_the_label_filter_takes_text_literally(console, lesions):
    console.open_study(lesions[0].study.uid)
    console.get_button("Filters").click()
    for text, study in [("Hamartoma ", DUTCH), ("stasis?", lesions[1].study)] * 2:
        with console.expect_answer() as answer:
            console.page.get_by_label("Label contains").fill(text)
            console.press_keys("Enter")
        assert [hit["study"] for hit in answer["hits"]] == [study.uid]
    assert console.query.pixel_counts["grey"] > 10


def test_arrow_keys_scroll_after_a_method_is_chosen(console, lesions):
    console.open_study(lesions[0].study.uid)
    method = console.page.get_by_label("Method")
    for name, key, step_mm in (("nodule", "ArrowDown", -2.5), ("comb", "ArrowUp", 2.5)):
        method.focus()
        with console.expect_answer():
            method.select_option(name)
        z_mm = console.query.z_mm
        console.press_keys(key)
        assert console.query.z_mm == pytest.approx(z_mm + step_mm, abs=0.11)
        expect(method).to_have_value(name)
        assert console.query.pixel_counts["grey"] > 10


def test_only_methods_that_apply_are_offered(console, http, petcts):
    page, case = console.page, petcts[0]
    console.open_study(case.study.uid)
    stack = get_study(http, case.study.uid)["stacks"][0]
    lesion_button = page.get_by_role("button", name="Lesion 1")
    for select_lesion in (
        lesion_button.click,
        lambda: page.mouse.click(*console.query.convert_to_screen(stack, *case.box.centre[:2])),
    ):
        assert list_methods(console) == ["HSM"]
        with console.expect_answer():
            page.get_by_label("Method").select_option("hsm")
        with console.expect_answer() as answer:
            select_lesion()
        assert answer["query"]["kind"] == "lesion" and answer["hits"]
        assert "HSM" not in list_methods(console)
        with console.expect_answer():
            page.get_by_label("Method").select_option("comb")
        with console.expect_answer() as answer:
            page.get_by_role("button", name="PET-CT SUVmax").click()
        assert answer["method"] == "hsm" and console.query.pixel_counts["hot"] > 100

    page.goto(f"/#/study/{GERMAN.uid}?method=nodule")  # a liver lesion
    expect(page.get_by_label("Method")).to_contain_text("Default: COMB")
    assert list_methods(console) == ["COMB"]


def test_a_mark_in_air_finds_no_lesion(console, http, petcts):
    page, case = console.page, petcts[1]
    console.open_study(case.study.uid)
    stack = get_study(http, case.study.uid)["stacks"][0]
    x_mm, y_mm, _ = stack["positions"][0]
    corner, beside = (
        console.query.convert_to_screen(stack, x_mm + dx, y_mm + 40) for dx in (8, 20)
    )
    lung = console.query.convert_to_screen(stack, -95, 20)
    urls = record_requests(page, SIMILAR)
    for start, end in ((corner, corner), (corner, beside), (lung, lung)):
        console.query.drag(start, end)
        expect(page.get_by_text("No lesion there")).to_be_visible()
        console.get_button("Dismiss").click()
        console.expect_failed_request(400)
    assert not urls and console.query.pixel_counts["hot"] > 100


def test_the_end_of_a_linked_series_is_shown(console, petcts, lesions):
    console.open_study(petcts[0].study.uid)
    with console.expect_answer() as answer:
        console.page.get_by_role("button", name="Lesion 1").click()
    hits = [hit["study"] for hit in answer["hits"]]
    console.hits.nth(hits.index(lesions[0].study.uid)).get_by_role("button").first.click()
    expect(console.explanation).to_contain_text("%")
    note = console.hit.element.get_by_text("End of series")
    for key in ("End", "Home"):
        expect(note).to_be_hidden()
        console.press_keys(key)
        expect(note).to_be_visible()
        console.press_keys("l")
        expect(note).to_be_hidden()
        console.press_keys("l", "c")
        assert console.query.pixel_counts["grey"] > 10 and console.hit.pixel_counts["grey"] > 10


def test_reload_back_and_forward_show_the_same_view(console, lesions):
    page = console.page

    def get_view():
        panes = [console.query, *[console.hit] * ("hit" in console.url_parameters)]
        page.mouse.move(0, 0)
        return [(pane.pixel_counts, pane.element.locator(".image").inner_text()) for pane in panes]

    console.open_study(lesions[0].study.uid)
    console.press_keys("ArrowUp", "4", "+", "+")
    single_view = get_view()
    console.press_keys("j")
    expect(console.explanation).to_contain_text("%")
    console.press_keys("ArrowDown", "1", "+")
    compared_view = get_view()
    for _ in range(2):
        with console.expect_answer():
            page.reload()
        expect(console.explanation).to_contain_text("%")
        assert get_view() == compared_view
        page.go_back()
        expect(console.hit.canvas).to_be_hidden()
        assert get_view() == single_view
        page.go_forward()
        expect(console.explanation).to_be_visible()
        assert get_view() == compared_view
        page.get_by_role("link", name="Studies").click()
        with console.expect_answer():
            page.go_back()
        expect(console.explanation).to_contain_text("%")
        assert get_view() == compared_view
    assert all(pixels["grey"] > 5 for pixels, _ in compared_view)


def test_a_click_on_the_left_image_keeps_the_hit_open(console, lesions):
    console.open_study(lesions[0].study.uid)
    console.press_keys("j")
    expect(console.explanation).to_contain_text("%")
    urls = record_requests(console.page, re.compile("/grow"))
    for _ in range(2):
        console.query.canvas.click()
        assert console.query.pixel_counts["outline"] and console.hit.pixel_counts["outline"]
    assert not urls and "hit" in console.url_parameters
    frame = console.query.canvas.bounding_box()
    x, y = frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2
    with console.expect_answer():
        console.query.drag((x - 30, y), (x + 30, y))
    assert "box" in console.url_parameters


def test_the_list_keeps_its_search_rows_and_position(console):
    page = console.page
    page.goto("/#/")
    page.get_by_label("Find a study").fill("filler")
    expect(page.locator("tbody a").first).to_contain_text("filler")
    console.get_button("Show more").click()
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(FILLER_COUNT)
    for _ in range(2):
        rows.last.click()
        expect(page.locator(".study")).to_be_visible()
        for navigate in (page.go_back, page.reload):
            navigate()
            expect(rows).to_have_count(FILLER_COUNT)
            expect(rows.last).to_be_in_viewport()
    assert "filler" not in page.url + page.evaluate("JSON.stringify(history.state)")


def test_ratings_are_kept_per_user_and_per_query(browser, node, console, petcts):
    def get_rating_button(owner, name):
        return owner.hits.first.get_by_role("button", name=name, exact=True)

    def open_query(owner, key):
        owner.page.goto("/#/blank")
        owner.open_study(petcts[0].study.uid)
        if key:
            with owner.expect_answer():
                owner.press_keys(key, "t")

    with open_console(browser, node, READER_TOKEN) as other:
        ratings = [
            (console, "", "Alike"),
            (other, "", "Not alike"),
            (console, "ArrowUp", "Not alike"),
            (console, "ArrowDown", "Alike"),
        ]
        for owner, key, name in ratings:
            open_query(owner, key)
            expect(owner.hits.first.locator("[aria-pressed=true]")).to_have_count(0)
            get_rating_button(owner, name).click()
            expect(get_rating_button(owner, name)).to_have_attribute("aria-pressed", "true")
        for owner, key, name in ratings:
            open_query(owner, key)
            expect(owner.hits.first.locator("[aria-pressed=true]")).to_have_text(name)
            assert owner.query.pixel_counts["grey"] > 10
