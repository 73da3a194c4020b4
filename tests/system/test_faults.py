"""Nothing acknowledged is lost, and no answer changes, whenever the node or a worker is killed.

`make faults` runs 200 kills. DICOMNODE_FAULT_SEED selects other kill times.
"""

import os
import shutil
from collections import Counter
from io import BytesIO
from itertools import count, cycle, islice

import pytest
from pydicom import dcmread

from dicomnode.dicom.building import encode_file
from tests.maintenance.helpers import create_marked_scan
from tests.system.fault_injection import PHASES, run_with_faults

KILL_COUNT = int(os.environ.get("DICOMNODE_FAULT_KILLS", "4"))
SEED = int(os.environ.get("DICOMNODE_FAULT_SEED", "0"))


@pytest.mark.timeout(300 + 60 * KILL_COUNT)
def test_killed_node_reaches_the_same_state_as_an_uninterrupted_one(tmp_path):
    scans = [create_marked_scan(n) for n in range(min(2 + KILL_COUNT // 4, 6))]
    files = (encode_file(instance) for _, images, marks in scans for instance in (*images, marks))
    sent = {instance.SOPInstanceUID: instance for instance in map(dcmread, map(BytesIO, files))}
    _, instances, answers, delivered = run_with_faults(tmp_path / "reference", scans)
    assert instances == sent
    assert len(delivered) >= 2 * (len(scans) - 1)
    remaining_kills, killed = Counter(islice(cycle(PHASES), KILL_COUNT)), Counter()
    for seed in count(1000 * SEED):
        performed_kills, *outcome = run_with_faults(
            tmp_path / f"run {seed}", scans, seed, remaining_kills
        )
        assert outcome == [sent, answers, delivered], f"run {seed}, after {performed_kills}"
        shutil.rmtree(tmp_path / f"run {seed}")
        killed += performed_kills
        print(f"{killed.total()} kills: {dict(sorted(killed.items()))}", flush=True)
        if not (
            remaining_kills := remaining_kills
            - Counter(phase for phase, _ in performed_kills.elements())
        ):
            break
