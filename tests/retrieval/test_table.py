"""The choice of a default method, from the registry's roles and the classes' sites."""

import pytest

from retrieval import METHODS
from retrieval.lesion import vector_methods
from retrieval.table import MethodEntry, choose_default_method


@pytest.mark.parametrize(
    ("kind", "site", "available", "expected"),
    [
        ("lesion", "lung", ["size", "comb", "nodule"], "nodule"),
        ("lesion", "lung", ["size", "comb"], "comb"),
        ("lesion", "liver", ["nodule", "size", "comb"], "comb"),
        ("lesion", "", ["nodule", "size", "comb"], "comb"),
        ("lesion", "liver", ["withdrawn", "hsm", "d10", "size"], "d10"),
        ("lesion", "lung", ["hsm"], "nodule"),
        ("petct", "lung", ["comb", "bow", "hsm"], "hsm"),
        ("petct", "lung", ["comb", "bow"], "bow"),
    ],
)
def test_default_method_depends_on_kind_site_and_availability(kind, site, available, expected):
    assert choose_default_method(kind, site, available) == expected


def test_one_class_and_one_row_make_the_default_for_a_site(monkeypatch):
    class LiverComb(vector_methods.Comb):
        site = "liver"

    monkeypatch.setattr(vector_methods, "LiverComb", LiverComb, raising=False)
    entry = MethodEntry("lesion", "vector_methods:LiverComb", "", "default")
    monkeypatch.setitem(METHODS, "liver", entry)
    defaults = [choose_default_method("lesion", site, METHODS) for site in ("liver", "lung", "")]
    assert defaults == ["liver", "nodule", "comb"]
