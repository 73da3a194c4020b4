import base64
import io
import json
import zlib

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, uid
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from dicomnode.reports import documents, files
from dicomnode.reports.dicom_reader import read_dicom_report
from dicomnode.reports.fhir_reader import ResourceIndex, read_fhir_document
from dicomnode.reports.files import is_report_file, read_report_files
from dicomnode.reports.hl7_reader import read_hl7_message
from dicomnode.reports.model import ReportBatch, ReportPatient
from dicomnode.reports.pathology import extract_specimens
from dicomnode.reports.vocabulary import load_vocabulary
from retrieval.errors import InputError

FINDING = "An 8 mm nodule (series 3, image 45)."
PID = "PID|1||123456789^^^SSA^SS~P1^^^HOSP^MR~E7^^^EPIC^PI||Doe^Jane||19600102|F"


def build_segment(name, **fields):
    values = {int(key[1:]): value for key, value in fields.items()}
    return "|".join([name, *(values.get(number, "") for number in range(1, max(values) + 1))])


def build_obx(text=FINDING, code="&GDT", value_type="TX", status="F", sub_id=""):
    return build_segment("OBX", f2=value_type, f3=code, f4=sub_id, f5=text, f11=status)


def build_message(*segments, message_type="ORU^R01", charset="", codec="utf-8"):
    header = f"MSH|^~\\&|RIS|H|||20240105120000||{message_type}|1|P|2.5.1||||||{charset}"
    return "\r".join([header, *segments]).encode(codec)


def build_oru(*observations, charset="", codec="utf-8", **fields):
    defaults = {"f3": "F9", "f4": "1^CT CHEST", "f7": "202401020930", "f18": "A1", "f25": "F"}
    request = build_segment("OBR", **defaults | fields)
    return build_message(PID, request, *observations, charset=charset, codec=codec)


def build_pdf(content=f"BT /F1 12 Tf ({FINDING}) Tj ET"):
    writer, stream, output = PdfWriter(), StreamObject(), io.BytesIO()
    page = writer.add_blank_page(600, 800)
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    resources = DictionaryObject({NameObject(k): NameObject(v) for k, v in font.items()})
    for name in ("/F1", "/Font"):
        resources = DictionaryObject({NameObject(name): resources})
    stream.set_data(zlib.compress(content.encode()))
    stream[NameObject("/Filter")] = NameObject("/FlateDecode")
    page[NameObject("/Resources")] = resources
    page[NameObject("/Contents")] = writer._add_object(stream)
    writer.write(output)
    return output.getvalue()


def read_one(message, default_charset=""):
    (report,) = read_hl7_message(message, default_charset).reports
    return report


def read_files(directory, contents):
    for name, content in contents.items():
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    paths = [directory / name for name in contents]
    assert all(map(is_report_file, paths))
    batches = [batch for _, batch in read_report_files(paths)]
    return ReportBatch(
        *([x for b in batches for x in getattr(b, n)] for n in ReportBatch.__slots__)
    )


def test_an_oru_gives_identity_numbers_and_dates():
    report = read_one(build_oru(build_obx(), "ZDS|1.2.3^RIS", f2="O5", f22="20240103101500+0100"))
    other_ids = (("E7", "EPIC"),)
    assert report.patient == ReportPatient("P1", "HOSP", "Doe^Jane", "19600102", "F", other_ids)
    assert (report.kind, report.identifier, report.text) == ("radiology", "F9", FINDING)
    assert (report.accession_number, report.other_accession_numbers) == ("A1", ("F9", "O5"))
    assert (report.study_uid, report.date, report.issued) == ("1.2.3", "20240102", "20240103101500")
    assert read_one(build_oru(build_obx(), f18="CHEST")).accession_number == "F9"


@pytest.mark.parametrize(
    ("request_status", "observation_status", "expected"),
    [
        ("F", "F", "final"),
        ("", "Final", "final"),
        ("C", "F", "corrected"),
        ("F", "C", "corrected"),
        ("F", "B", "addendum"),
        ("A", "F", "preliminary"),
        ("R", "", "preliminary"),
        ("F", "P", "preliminary"),
        ("Wet Read", "", "preliminary"),
        ("X", "F", "cancelled"),
        ("C", "W", "cancelled"),
        ("", "D", "cancelled"),
    ],
)
def test_hl7_statuses(request_status, observation_status, expected):
    message = build_oru(build_obx(status=observation_status), f25=request_status)
    assert read_one(message).status == expected


def test_a_deleted_observation_is_left_out_and_an_addendum_alone_supplements():
    report = read_one(build_oru(build_obx("Wrong.", status="D"), build_obx()))
    assert (report.status, report.text) == ("corrected", FINDING)
    assert read_one(build_oru(build_obx(code="&ADT"))).status == "addendum"
    assert read_one(build_oru(build_obx(code="&ADT"), build_obx())).status == "final"


def test_a_cancellation_that_shows_no_kind_applies_to_both():
    reports = read_hl7_message(build_oru(f4="77", f25="X")).reports
    assert [(r.kind, r.identifier) for r in reports] == [("radiology", "F9"), ("pathology", "F9")]


def test_hl7_text_keeps_lines_escapes_and_stray_separators():
    text = r"A\.br\B~\H\C\N\ \T\ \F\ 10^3 R&D \XC3A9\ \E\X41" + "\nraw line"
    assert read_one(build_oru(build_obx(text))).text == "A\nB\nC & | 10^3 R&D é \\X41\nraw line"


@pytest.mark.parametrize(
    ("text", "codec", "charset", "default_charset"),
    [
        ("größer", "utf-8", "", ""),
        ("größer", "latin-1", "", ""),
        ("größer", "latin-1", "8859/1", "utf-8"),
        ("płuco", "iso8859-2", "8859/2", ""),
        ("płuco", "cp1250", "", "windows-1250"),
        ("結節功", "big5", "BIG-5", ""),  # whose last byte is a backslash
        ("結節", "iso2022_jp", "~ISO IR87", ""),
    ],
)
def test_character_sets(text, codec, charset, default_charset):
    message = build_oru(build_obx(text), charset=charset, codec=codec)
    assert read_one(message, default_charset).text == text


def test_observation_sub_ids_number_the_specimens():
    sites = [build_obx(t, "22633-2", sub_id=n) for n, t in (("1", "RUL"), ("2", "Liver"))]
    results = [build_obx(t, "22637-3", sub_id=n) for n, t in (("1", "Scar"), ("2", "Cyst"))]
    specimen = build_segment("SPM", f8="^Lung", f17="20231230")
    report = read_one(build_oru(*sites, *results, specimen))
    assert report.text == "Specimen:\n1. RUL\n2. Liver\n\nFinal diagnosis:\n1. Scar\n2. Cyst"
    assert (report.kind, report.date, report.specimen_source) == ("pathology", "20231230", "Lung")


def test_each_order_goes_with_the_patient_before_it():
    order = [build_segment("OBR", f3="F1", f24="CT"), build_obx()]
    reports = read_hl7_message(build_message(PID, *order, "PID|2||P2", *order)).reports
    assert [report.patient.patient_id for report in reports] == ["P1", "P2"]


def test_embedded_documents():
    cda = (
        f"<ClinicalDocument><title>x</title><structuredBody><text>{FINDING}</text><entry>y</entry>"
    )
    for media_type, content in (("Application^PDF", build_pdf()), ("Text^XML", cda.encode())):
        value = f"^{media_type}^Base64^{base64.b64encode(content).decode()}"
        assert read_one(build_oru(build_obx(value, value_type="ED"))).text == FINDING


def test_a_merge_pairs_identifiers_by_issuer():
    merge = "MRG|P0^^^HOSP^MR~E6^^^EPIC^PI~X^^^OTHER"
    merges = read_hl7_message(build_message(PID, merge, message_type="ADT^A40")).merges
    pairs = [(m.former.patient_id, m.current.patient_id, m.current.issuer) for m in merges]
    assert pairs == [("P0", "P1", "HOSP"), ("E6", "E7", "EPIC")]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"", "valid MSH"),
        (b"MSH|^^\\&|", "repeats"),
        (build_message(PID), "0 OBR"),
        (build_message("OBR|1"), "no PID"),
        (build_message(PID, message_type="Doe"[:2]), "MSH-9"),
        (build_message(PID, message_type="ADT^A40"), "no MRG"),
        (build_message(PID, "MRG|", message_type="ADT^A40"), "lacks a patient ID"),
        (build_oru() + b"\r" + build_oru(), "more than one MSH"),
        (build_oru(build_obx("é"), charset="UNICODE UTF-8", codec="latin-1"), "not valid utf-8"),
        (build_oru(build_obx("é"), charset="Doe"), "character set"),
        (build_oru(build_obx(), f3="9" * 300), "over 256"),
        (build_oru(build_obx("x" * 200_001)), "over 200,000"),
        (build_oru(*["NTE|1"] * 20_000), "over 20,000 lines"),
        (build_oru(build_obx("^^PDF^Base64^Doe!", value_type="ED")), "Base64"),
        (build_oru(build_obx("^^PDF^Base64^RG9l", value_type="ED")), "PDF is corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_is_refused_without_quoting_it(message, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_hl7_message(message)
    assert "Doe" not in str(error.value)


def test_pdf_limits(monkeypatch):
    with pytest.raises(InputError, match="over 4 MB"):
        documents.extract_document_text(build_pdf(" " * 5 * 2**20), "")
    monkeypatch.setattr(documents, "MAX_PDF_OPERATORS", 10)
    with pytest.raises(InputError, match="drawing operators"):
        documents.extract_document_text(build_pdf("q Q " * 10), "")


def test_markup_resolves_no_entity_and_drops_struck_out_text():
    markup = '<!DOCTYPE d [<!ENTITY e "secret">]><p>a &lt; b &e;<del>c</del><script>d</script></p>'
    assert documents.extract_markup_text(markup).split()[-4:] == ["a", "<", "b", "&e;"]


def test_a_batch_file_survives_a_bad_message(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BATCH_SIZE", 1)
    good = build_oru(build_obx())
    messages = [b"FHS|^~\\&", b"\x0b" + good + b"\r\x1c", build_message(PID), good, b"FTS|1"]
    batch = read_files(tmp_path, {"feed.txt": b"\r".join(messages).replace(b"\r", b"\r\n")})
    assert [report.text for report in batch.reports] == [FINDING, FINDING]
    assert batch.skipped == ["message 2: the ORU message has 0 OBR segments, not 1 to 200"]


def build_item(value_type, name, *children, relationship="CONTAINS", **attributes):
    item, concept = Dataset(), Dataset()
    concept.update({"CodeValue": name[:6], "CodeMeaning": name})
    item.update({"ValueType": value_type, "RelationshipType": relationship} | attributes)
    item.update({"ConceptNameCodeSequence": [concept], "ContentSequence": list(children)})
    return item


def build_sr(*items, title="Report", **attributes):
    identity = {"SOPClassUID": uid.BasicTextSRStorage, "SOPInstanceUID": "1.2", "PatientID": "P1"}
    return build_item("CONTAINER", title, *items, **identity | attributes)


def test_a_text_sr_gives_its_sections_and_predecessor():
    observer = build_item("TEXT", "Observer", relationship="HAS OBS CONTEXT", TextValue="Doe")
    findings = build_item("CONTAINER", "Findings", build_item("TEXT", "Finding", TextValue=FINDING))
    dataset = build_sr(observer, findings, AccessionNumber="A1", ContentDate="20240102")
    (report,) = read_dicom_report(dataset).reports
    assert (report.kind, report.text) == ("radiology", f"Findings:\n{FINDING}")
    assert (report.status, report.accession_number, report.issued[:8]) == (
        "final",
        "A1",
        "20240102",
    )
    instance = build_item("", "", ReferencedSOPInstanceUID="1.1")
    series = build_item("", "", ReferencedSOPSequence=[instance])
    dataset.PredecessorDocumentsSequence = [build_item("", "", ReferencedSeriesSequence=[series])]
    (report,) = read_dicom_report(dataset).reports
    assert (report.status, report.replaces) == ("corrected", ("1.1",))
    dataset.PreliminaryFlag = "PRELIMINARY"
    assert read_dicom_report(dataset).reports[0].status == "preliminary"


def test_an_sr_without_narrative_is_skipped_and_a_deep_one_refused():
    item = build_item("TEXT", "Tracking Identifier", TextValue="Lesion 1")
    assert "no narrative" in read_dicom_report(build_sr(item, title="126000")).skipped[0]
    assert read_dicom_report(build_sr()).skipped == ["it has no report text"]
    for _ in range(40):
        item = build_item("CONTAINER", "Findings", item)
    with pytest.raises(InputError, match="nested"):
        read_dicom_report(build_sr(item))


def test_an_encapsulated_pdf():
    attributes = {"SOPClassUID": uid.EncapsulatedPDFStorage, "DocumentTitle": "Pathology report"}
    (report,) = read_dicom_report(build_sr(EncapsulatedDocument=build_pdf(), **attributes)).reports
    assert (report.kind, report.text) == ("pathology", FINDING)
    assert read_dicom_report(build_sr(EncapsulatedDocument=build_pdf(""), **attributes)).skipped


PATIENT = {
    "resourceType": "Patient",
    "id": "7",
    "identifier": [{"value": "X"}, {"type": {"coding": [{"code": "MR"}]}, "value": "P1"}],
    "name": [{"family": "Doe", "given": ["Jane"]}],
    "gender": "female",
    "birthDate": "1960-01-02",
}
DIAGNOSTIC_REPORT = {
    "resourceType": "DiagnosticReport",
    "identifier": [{"value": "R1"}, {"type": {"coding": [{"code": "ACSN"}]}, "value": "A1"}],
    "status": "amended",
    "category": [{"coding": [{"code": "RAD"}]}],
    "subject": {"reference": "Patient/7"},
    "effectiveDateTime": "2024-01-02T09:30:00+01:00",
    "text": {"div": f"<div><p>{FINDING}</p></div>"},
    "conclusion": "Nodule.",
    "contained": [{"id": "s", "identifier": [{"value": "urn:oid:1.2.3"}]}],
    "study": [{"reference": "#s"}],
}
BUNDLE = {
    "resourceType": "Bundle",
    "entry": [
        {"resource": DIAGNOSTIC_REPORT | {"subject": {"reference": "urn:uuid:1"}}},
        {"fullUrl": "urn:uuid:1", "resource": PATIENT},
    ],
}


@pytest.mark.parametrize(
    "contents",
    [
        {"a.json": json.dumps(DIAGNOSTIC_REPORT, indent=1), "b.json": json.dumps(PATIENT)},
        {"a.ndjson": f"{json.dumps(DIAGNOSTIC_REPORT)}\r\n\r\n{json.dumps(PATIENT)}"},
        {"a.json": f"{json.dumps(DIAGNOSTIC_REPORT)}\n{json.dumps(PATIENT)}"},
        {"a.json": "\ufeff" + json.dumps(BUNDLE)},
    ],
)
def test_fhir_references_are_resolved_in_any_packaging(tmp_path, contents):
    (report,) = read_files(tmp_path, contents).reports
    assert report.patient == ReportPatient("P1", "", "Doe^Jane", "19600102", "F", (("X", ""),))
    assert (report.identifier, report.accession_number, report.study_uid) == ("R1", "A1", "1.2.3")
    assert (report.status, report.date) == ("corrected", "20240102")
    assert report.text == f"{FINDING}\n\nImpression:\nNodule."


def test_an_absent_or_ambiguous_patient_resource_names_no_patient(tmp_path):
    for patients in ([], [PATIENT, PATIENT | {"identifier": [{"value": "P2"}]}]):
        batch = read_files(tmp_path, {"a.json": json.dumps([DIAGNOSTIC_REPORT, *patients])})
        assert batch.reports[0].patient.patient_id == ""


def test_a_fhir_date_in_another_format_is_refused():
    resource = DIAGNOSTIC_REPORT | {"effectiveDateTime": "01/02/2024"}
    assert "not YYYY-MM-DD" in read_fhir_document(resource, ResourceIndex()).skipped[0]


def test_a_bad_ndjson_line_is_skipped_with_its_number(tmp_path):
    lines = ['{"Doe', "[" * 100_000, json.dumps(DIAGNOSTIC_REPORT), "[" * 20 + "]" * 20]
    batch = read_files(tmp_path, {"a.ndjson": "\n".join(lines)})
    assert len(batch.reports) == 1
    assert [cause[:6] for cause in batch.skipped] == ["line 1", "line 2", "line 4"]
    assert "Doe" not in "".join(batch.skipped)


def test_a_csv_export(tmp_path):
    rows = [
        "MRN;Collection Date;Site;Final Diagnosis;Status",
        "007;01/02/2024;RUL;Hamartoma;Final",
        "008;25/02/2024 1:05 PM;Liver;Cyst;Prelim",
        "009;soon;Liver;Cyst;Final",
    ]
    batch = read_files(tmp_path, {"a.csv": "\n".join(rows)})
    assert [(r.kind, r.patient.patient_id, r.date, r.status) for r in batch.reports] == [
        ("pathology", "007", "20240201", "final"),
        ("pathology", "008", "20240225", "preliminary"),
    ]
    assert batch.reports[0].text == "Final diagnosis:\nHamartoma"
    assert batch.skipped[0].startswith("row 4: the date is not a date")
    assert "day or the month" in read_files(tmp_path, {"a.csv": "\n".join(rows[:2])}).skipped[0]


def test_the_rows_of_one_report_are_joined(tmp_path):
    rows = "mrn,date,accession,site,diagnosis\n1,20240102,S1,RUL,Scar\n1,20240102,S1,Liver,Cyst"
    (report,) = read_files(tmp_path, {"a.csv": rows}).reports
    specimens = extract_specimens(report.text, load_vocabulary())
    assert [(s.site, s.term) for s in specimens] == [("lung", "Scar"), ("liver", "Cyst")]
    rows = "accession,line,text\nA1,1,A 5 mm\nA1,2,nodule."
    assert [r.text for r in read_files(tmp_path, {"a.csv": rows}).reports] == ["A 5 mm\nnodule."]


def test_an_excel_export(tmp_path):
    workbook, output = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["Accession Number", "Exam Date", "Report Text", "Impression"])
    workbook.active.append(["A1", "2 Jan 2024", FINDING, "Nodule."])
    workbook.save(output)
    (report,) = read_files(tmp_path, {"a.xlsx": output.getvalue()}).reports
    assert (report.kind, report.accession_number, report.date) == ("radiology", "A1", "20240102")
    assert report.text == f"{FINDING}\n\nImpression:\nNodule."


def test_other_files_are_no_report_files(tmp_path):
    contents = {"a.csv": "accession,diagnosis\n1,x", "b.csv": "image,text\n1,x", "c.json": "{}"}
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    assert not any(is_report_file(tmp_path / name) for name in (*contents, "absent.hl7"))


FRAGMENTS = st.sampled_from([b"|", b"^", b"~", b"\\", b"&", b"\r", b"\\X", b"\\.sp99", b"\rOBR|"])
EDITS = st.lists(
    st.tuples(st.integers(0, 400), st.integers(0, 9), FRAGMENTS | st.binary(max_size=3))
)


@given(EDITS, st.sampled_from(["ORU^R01", "ADT^A40"]))
def test_a_mutated_message_is_read_or_refused(edits, message_type):
    message = bytearray(build_oru(build_obx(), build_obx("^^^A^<p>x", value_type="ED"), "MRG|P0"))
    message = message.replace(b"ORU^R01", message_type.encode())
    for position, length, replacement in edits:
        message[position : position + length] = replacement
    try:
        batch = read_hl7_message(bytes(message))
    except InputError:
        return
    assert all(r.identifier and (r.text or r.status == "cancelled") for r in batch.reports)
    assert all(merge.former.patient_id and merge.current.patient_id for merge in batch.merges)


KEYS = st.sampled_from(
    [*DIAGNOSTIC_REPORT, *PATIENT, "presentedForm", "data", "reference", "value", "result", "div"]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.just("#s"),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(KEYS, children, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS.filter(lambda key: key != "resourceType"), JSON_VALUES, max_size=4))
def test_a_mutated_resource_is_read_or_skipped(changes):
    document, index = [DIAGNOSTIC_REPORT | changes, PATIENT | changes], ResourceIndex()
    index.add_document(document)
    batch = read_fhir_document(document, index)
    assert len(batch.reports) + len(batch.skipped) >= 1


@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        (
            [build_obx("See note"), "NTE|1||No effusion.", f"NTE|2||{FINDING}"],
            f"No effusion.\n{FINDING}",
        ),
        ([build_obx(""), f"NTE|1||{FINDING}"], FINDING),
        ([f"NTE|1||FINDINGS: {FINDING}"], f"FINDINGS: {FINDING}"),
        (["NTE|1||Diagnosis: cough", build_obx(), "NTE|1||Sent by fax."], FINDING),
        (["NTE|1||Patient has a nodule."], None),
        (
            [build_obx("", status="O"), build_obx("Cough.", status="O"), build_obx()],
            f"Cough.\n{FINDING}",
        ),
        ([build_obx(r"CT\PET: no mass\.br\L\R<br>End")], "CT\\PET: no mass\nL\\R\nEnd"),
        ([build_obx(f"^^PDF^Hex^{build_pdf().hex()}", value_type="ED")], FINDING),
    ],
    ids=range(8),
)
def test_text_layouts_of_a_final_report(segments, expected):
    reports = read_hl7_message(build_oru(*segments)).reports
    assert [(r.text, r.status) for r in reports] == ([(expected, "final")] if expected else [])


def test_a_csv_in_the_windows_encoding_is_read(tmp_path):
    (path := tmp_path / "export.csv").write_bytes(
        "PAT_MRN_ID;Accession #;Report\r\n007;A1;Nodule, 8 × 6 mm\r\n".encode("cp1252")
    )
    [(_, batch)] = read_report_files([path])
    [report] = batch.reports
    assert (report.patient.patient_id, report.text) == ("007", "Nodule, 8 × 6 mm")
