"""The syrupy extension behind `suites/test_golden.py`."""

import json
from typing import Any

from syrupy.assertion import SnapshotAssertion
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode
from syrupy.location import PyTestLocation
from syrupy.types import SnapshotIndex

from specparity.harness.goldens.store import SNAPSHOTS, close, load, serialize


class GoldenExtension(SingleFileSnapshotExtension):
    """One JSON file for each golden, named after it, in the installed package."""

    _write_mode = WriteMode.TEXT
    file_extension = "json"

    @classmethod
    def dirname(cls, *, test_location: PyTestLocation) -> str:
        return str(SNAPSHOTS)

    @classmethod
    def get_snapshot_name(cls, *, test_location: PyTestLocation, index: SnapshotIndex = 0) -> str:
        return str(index)

    def serialize(self, data: Any, **options: Any) -> str:
        return serialize(data)

    def matches(self, *, serialized_data: Any, snapshot_data: Any) -> bool:
        return close(json.loads(serialized_data), json.loads(snapshot_data))


def stored(snapshot: SnapshotAssertion, name: str) -> SnapshotAssertion:
    if not snapshot.update_snapshots:
        load(name)  # says in one line why a golden is unusable
    return snapshot(name=name, extension_class=GoldenExtension)
