"""A query by box may wait for evicted images, so it must hold no snapshot meanwhile."""

import threading


def test_no_read_transaction_is_open_while_a_box_is_described(node, monkeypatch):
    _, images, _, box = node.add_marked_study("boxed")
    call_worker, open_transactions = node.node.foreground_workers.call, []

    def record_readers(*arguments):
        readers = [line.split() for line in node.store.env.readers().splitlines()[1:]]
        thread = f"{threading.get_ident():x}"
        open_transactions.append([r for r in readers if r[1] == thread and r[2] != "-"])
        return call_worker(*arguments)

    monkeypatch.setattr(node.node.foreground_workers, "call", record_readers)
    node.search_similar(images[0].SeriesInstanceUID, box=box)
    assert open_transactions == [[]]
