"""A synthetic archive in which every CT is marked."""

from dicomnode.synthetic.archive import (
    LESION_TYPES,
    TUMOURS,
    generate_lesion_case,
    generate_petct_case,
)

CASES_PER_TYPE = 4
ARCHIVE_SIZE = CASES_PER_TYPE * len(LESION_TYPES) + len(TUMOURS)


def generate_marked_archive():
    kinds = list(LESION_TYPES) * CASES_PER_TYPE
    lesions = [generate_lesion_case(number, kind) for number, kind in enumerate(kinds, start=1)]
    tumours = enumerate(TUMOURS, start=len(kinds) + 1)
    return lesions + [generate_petct_case(number, tumour) for number, tumour in tumours]
