"""Serialises some records, compresses them and takes their checksum."""

import hashlib
import json
import zlib


def make_records(count: int) -> list[dict[str, object]]:
    return [{"id": i, "name": f"user{i * 7919 % 10007}"} for i in range(count)]


def save_records(records: list[dict[str, object]]) -> str:
    text = json.dumps(records).encode()
    packed = zlib.compress(text, level=9)
    return hashlib.sha256(packed).hexdigest()


for _ in range(8):
    save_records(make_records(100_000))
