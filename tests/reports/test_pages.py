"""The report and the index, in Chromium without network access."""

import dataclasses
import io
import shutil

import numpy as np
import pytest
from nibabel.affines import apply_affine
from PIL import Image
from playwright.sync_api import sync_playwright
from support import read_rows, run_mglia, save_nifti

from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.reader import read_scan
from mglia_monai.records.candidates import Candidate, StoredCandidate
from mglia_monai.records.case_files import CaseFiles
from mglia_monai.reports.pages import write_report

MARKUP_NAME = "=1+1 <img src=x onerror=alert(1)> #?%20&amp;"
SHAPE = (80, 70, 50)
LPS_AFFINE = np.diag([-0.6, -0.6, 0.8, 1])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A result directory with a sac on the patient's left, a negative case and a failure."""
    root = tmp_path_factory.mktemp("pages")
    ras_mm = apply_affine(LPS_AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1) - np.array(SHAPE) / 2)
    artery = np.hypot(ras_mm[..., 1], ras_mm[..., 2]) < 1.5
    sac = np.linalg.norm(ras_mm - (-14, 0, 3.5), axis=-1) < 3
    # Left of and superior to the sac, and the only object that the slices show as white.
    metal_marker = np.linalg.norm(ras_mm - (-22, 0, 8), axis=-1) < 1.5
    hu = np.select([metal_marker, artery | sac], [2000, 350], 40).astype(np.int16)
    for name, mask in ((MARKUP_NAME, sac & ~artery), ("negative", np.zeros(SHAPE))):
        scan_path = save_nifti(root / f"{name}.nii", hu, LPS_AFFINE)
        mask_path = save_nifti(root / "mask.nii", mask.astype(np.uint8), LPS_AFFINE)
        assert run_mglia("measure", scan_path, mask_path, "-o", root / "results") == 0
    (root / "<b>bad.nii").write_text("not an image")
    with pytest.raises(SystemExit):
        run_mglia("segment", root / "<b>bad.nii", "-o", root / "results")
    return root / "results"


@pytest.fixture(scope="module")
def browser():
    if not (executable_path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def page(browser):
    """A page that must cause no console message, error, dialog or network request."""
    page = browser.new_context(offline=True).new_page()
    unexpected_events = []
    for event_name in ("console", "pageerror", "dialog", "requestfailed"):
        page.on(event_name, lambda event: unexpected_events.append(event))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or unexpected_events.append(request))
    yield page
    assert unexpected_events == []


def capture_pixels(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB"), int)


def compute_orange_fraction(pixels):
    return (pixels[..., 0] - pixels[..., 2] > 100).mean()


def test_report_is_self_contained_and_interactive(page, results, tmp_path):
    page.goto(shutil.copy(results / MARKUP_NAME / "report.html", tmp_path / "copy.html").as_uri())
    assert page.inner_text("h1").startswith(f"{MARKUP_NAME}: 1 finding")
    assert not page.query_selector("img")
    assert "no head" in page.inner_text(".warning")

    axial = page.locator(".slices").first
    initial_pixels = capture_pixels(axial.locator("svg"))
    initial_position = axial.locator("output").inner_text()
    axial.locator("svg").hover()
    page.mouse.wheel(0, 100)
    page.wait_for_function(f"document.querySelector('output').textContent !== '{initial_position}'")
    axial.locator("input").fill("30")
    assert not axial.locator(".contour").get_attribute("d")
    assert (capture_pixels(axial.locator("svg")) != initial_pixels).mean() > 0.02

    canvas = page.locator("canvas")
    initial_pixels = capture_pixels(canvas)
    assert compute_orange_fraction(initial_pixels) > 0.02
    canvas.drag_to(canvas, target_position={"x": 20, "y": 20})
    assert (capture_pixels(canvas) != initial_pixels).mean() > 0.05


def test_left_sided_aneurysm_is_on_the_side_labeled_l(page, results):
    page.goto((results / MARKUP_NAME / "report.html").as_uri())
    for view in ("Axial", "Coronal"):
        projection = page.get_by_label(f"{view} projection")
        right_x, left_x = (projection.locator(".orientation", has_text=label).bounding_box()["x"] for label in "RL")
        marker_box = projection.locator(".marker").bounding_box()
        projection_box = projection.bounding_box()
        x = marker_box["x"] + marker_box["width"] / 2
        y = marker_box["y"] + marker_box["height"] / 2
        assert right_x < (right_x + left_x) / 2 < x < left_x
        assert capture_pixels(projection)[round(y - projection_box["y"]), round(x - projection_box["x"])].min() > 120

    coronal = page.locator("svg[aria-label='Coronal slice']")
    gray = capture_pixels(coronal).min(2)
    rows, columns = np.nonzero(gray[: int(0.8 * len(gray))] > 250)  # The white scale bar is below these rows.
    assert columns.mean() > 0.7 * gray.shape[1]
    assert rows.mean() < 0.4 * gray.shape[0]
    assert coronal.locator(".orientation").all_text_contents() == list("RLSI")


def test_candidate_is_shown_in_three_planes_with_its_contour(page, results, tmp_path):
    scan = read_scan(results.parent / "negative.nii").reorient()
    (lesion,) = find_lesions(Volume(scan.voxels, scan.affine), threshold=1000)
    candidates = [StoredCandidate.from_candidate(Candidate(lesion, 0.3))]
    result = dataclasses.replace(CaseFiles(results / "negative").read_findings(), candidates=candidates)
    write_report(result, scan, [], CaseFiles(tmp_path))

    page.goto(CaseFiles(tmp_path).report.as_uri())

    for view in ("axial", "coronal", "sagittal"):
        pixels = capture_pixels(page.get_by_label(f"Candidate 1, {view}"))
        assert pixels[len(pixels) // 2, len(pixels) // 2].min() > 240
        assert compute_orange_fraction(pixels) > 0.001


def test_index_sorts_and_links_to_reports_that_link_back(page, results):
    page.goto((results / "index.html").as_uri())
    case_cells = page.locator("tbody td:nth-child(2)")
    assert case_cells.all_inner_texts() == ["<b>bad", MARKUP_NAME, "negative"]
    assert "damaged" in page.inner_text(".failed")
    page.wait_for_function("[...document.images].filter(image => image.naturalWidth).length === 2")
    page.get_by_role("button", name="Findings").click()
    assert case_cells.all_inner_texts() == ["negative", MARKUP_NAME, "<b>bad"]
    page.get_by_role("link", name="=1+1").click()
    assert page.inner_text("h1").startswith(MARKUP_NAME)
    page.get_by_role("link", name="All cases").click()
    assert page.inner_text("h1").startswith("3 cases")


def test_pages_contain_no_path(results):
    for path in (results / "index.html", results / "negative" / "report.html"):
        assert results.parent.name not in path.read_text(encoding="utf-8")


def test_formula_in_a_case_name_is_escaped_in_the_table(results):
    assert f"'{MARKUP_NAME}" in [row["case"] for row in read_rows(results)]
