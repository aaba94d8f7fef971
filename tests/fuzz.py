"""Feeds damaged and odd files to `natloss score`: `make fuzz`, or `fuzz.py [SECONDS [SEED]]`.

Each must give a report, or one line and status 2. Anything else is a finding: a traceback, a
warning, other text on standard error, a crash, a hang, or more memory than the cap.
"""

import bz2
import faulthandler
import gzip
import io
import json
import lzma
import multiprocessing
import os
import random
import re
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from itertools import product
from pathlib import Path
from unittest import mock

import generated_files
import numpy as np
import polars as pl
import test_score_files as known
from commands import FILES, natloss

MEMORY_CAP, LONGEST_SECONDS = 3 * 2**30, 30
FINDINGS = Path("build/fuzz").absolute()
NAMES = ["y", "label", "id", "p", "w", "a", "b", "0", "1", "2", "p_a", "*", "p*", "true_*", ""]
WORDS = [
    *NAMES,
    *"\"',;|\t\r\n\0 []{}:%#-.\\\ufeff\u2028\x85٣²é",
    *["nan", "inf", "-inf", "NA", "null", "true", "1e999", "-1", "0.5", "0,5", "1e-320", "1e308"],
    *["[]", "[[1]]", "[null]", "{}", '{"a": 1}', "9" * 40, "\\ud800", "x^2", "^a.*$", "\r\n"],
]
VALUES = [None, "", "a", 0, -1, 2**70, 0.5, 1e308, np.nan, True, [], [None], [[1]], {}, {"a": [1]}]
TYPES = [
    *[pl.String, pl.Binary, pl.Boolean, pl.Categorical, pl.Int8, pl.UInt64, pl.Int128, pl.Null],
    *[pl.Float16, pl.Float32, pl.Decimal(9, 3), pl.Date, pl.Datetime, pl.Duration, pl.Time],
]
ARRAY_TYPES = [
    ">f4",
    "f2",
    "g",
    "c8",
    "?",
    "u8",
    "U3",
    ">U9",
    "S3",
    "M8[s]",
    "m8[s]",
    "V2",
    "f4,i2",
]


def samples():
    """Each is the contents of a file and of any truth, and the flags."""
    found = [(*both, ()) for both in [*known.TWO_FILES.values()] * 5 + [*known.BAD_PAIRS.values()]]
    for case in [*known.READABLE.values(), *known.SOFT.values()] * 5 + [*known.REFUSED.values()]:
        content, *flags = case if isinstance(case, tuple) else (case,)
        found.append((content, None, flags))
    found += [(path.read_bytes(), None, ()) for path in sorted(FILES.iterdir())]
    with tempfile.TemporaryDirectory() as folder:
        for layout, seed in product(generated_files.LAYOUTS, range(20)):
            study, (path, *rest) = generated_files.generate(folder, layout, seed)
            truth = Path(rest[1]).read_bytes() if "--truth" in rest else None
            found.append(
                (Path(path).read_bytes(), truth, ("--label", study.flags.get("--label", "y_true")))
            )
    return [sample for sample in found if len(sample[0]) < 10_000]


def as_bytes(content):
    return content if isinstance(content, bytes) else content.replace(" / ", "\n").encode() + b"\n"


def damaged(rng, data):
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice([0, 1, 1, 2, 8, 50])
    match rng.randrange(7):
        case 0 | 1:  # a binary format survives this for longest
            return data[:start] + rng.randbytes(1) + data[start + 1 :]
        case 2:
            return data[:start] + rng.choice([b"\0", b"\x7f", b"\xff"]) * (end - start) + data[end:]
        case 3:
            return data[:start] + rng.choice([b"", data[end:]])
        case 4:
            return data[:start] + data[start:end] * rng.choice([2, 3, 9, 300, 20_000]) + data[end:]
    words = list(re.finditer(rb"[\w.]+", data[:5000]))
    start, end = rng.choice(words).span() if words else (start, end)
    return data[:start] + rng.choice(WORDS).encode() + data[end:]


def retyped(rng, frame):
    """With one column of another type, in a list or an object, or under another name."""
    column = pl.nth(rng.randrange(frame.width))
    changes = [
        column.cast(rng.choice(TYPES), strict=False),
        pl.concat_list(column, column).list.head(rng.randrange(3)),
        pl.concat_arr(column),
        pl.struct(column),
        pl.when(pl.int_range(pl.len()) != rng.randrange(3)).then(column),
        column.alias(rng.choice(WORDS)),
    ]
    return frame.with_columns(rng.choice(changes))


def converted(rng, data):
    """The same table in another format, with oddities that only that format can hold."""
    frame = pl.read_ndjson(data) if data.startswith(b"{") else pl.read_csv(data)
    frame = pl.concat([frame] * rng.choice([1, 1, 1, 40]))
    for _ in range(rng.randrange(3)):
        frame = retyped(rng, frame)
    # Parquet is the rarest, since it starts a process.
    match rng.choices(["Parquet", "JSON Lines", "array", "workbook"], [1, 5, 3, 2])[0]:
        case "Parquet":
            options = {"compression": rng.choice(["uncompressed", "zstd", "snappy"])}
            return known.saved(lambda file: frame.write_parquet(file, row_group_size=30, **options))
        case "JSON Lines":
            rows = frame.to_dicts()
            rng.choice(rows)[rng.choice(frame.columns)] = rng.choice(VALUES)
            return as_bytes(known.json_lines(*rows))
        case "array":
            array = frame.to_numpy(structured=True)
            types = [rng.choice([rng.choice(ARRAY_TYPES), array.dtype[n]]) for n in frame.columns]
            array = array.astype(list(zip(frame.columns, types, strict=True)))
            array = rng.choice([array, array[rng.choice(frame.columns)]])
            return known.saved(lambda file: np.save(file, array))
    return known.workbook([frame.columns, *frame.rows()])


def repacked(rng, data):
    """A workbook whose checksums hold, so that the damage reaches its XML."""
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(new := io.BytesIO(), "w") as book,
    ):
        victim = rng.choice([name for name in old.namelist() if name.startswith("xl/w")])
        for name in old.namelist():
            book.writestr(name, damaged(rng, old.read(name)) if name == victim else old.read(name))
    return new.getvalue()


def varied(rng, content):
    data = as_bytes(content)
    with warnings.catch_warnings(action="ignore"):
        try:
            data = converted(rng, data) if rng.random() < 0.5 else data
            data = repacked(rng, data) if data.startswith(b"PK") and rng.random() < 0.7 else data
        except (Exception, pl.exceptions.PanicException):  # noqa: BLE001 - not every table fits
            pass
    for _ in range(rng.choice([0, 0, 0, 1, 1, 1, 3])):
        data = damaged(rng, data[: 2**21])
    return rng.choice([gzip, bz2, lzma]).compress(data) if rng.random() < 0.03 else data


def write_case(rng, pool):
    """Into the current folder. Returns the command's arguments."""
    content, truth, flags = rng.choice(pool)
    files, arguments = {"predictions": content}, ["score", "predictions", *flags]
    if truth is not None or rng.random() < 0.1:
        files["truth"] = truth or content
    if rng.random() < 0.25:
        files["against"] = content if rng.random() < 0.8 else rng.choice(pool)[0]
    victim = rng.choice(list(files))
    for name, each in files.items():
        is_varied = name == victim or rng.random() < 0.2
        Path(name).write_bytes(varied(rng, each) if is_varied else as_bytes(each))
        arguments += [] if name == "predictions" else [f"--{name}", name]
    for flag in ("--label", "--pred", "--id", "--weight", "--cluster", "--positive"):
        arguments += [flag, rng.choice(NAMES)] if rng.random() < 0.02 else []
    chances = {"--logits": 0.05, "--clip=1e-9": 0.1, "--json": 0.7, "--html=page": 0.002}
    return arguments + [flag for flag, chance in chances.items() if rng.random() < chance]


def run(rng, arguments):
    """Tiny blocks take a small file through the code for a large one."""
    first, later = rng.choice([(2**20, 2**23), (2**20, 2**23), (60, 200)])
    if max(path.stat().st_size for path in Path().iterdir()) > 10_000:
        first, later = 2**20, 2**23
    stdin = Path("predictions").read_bytes()
    arguments = ["score", rng.choice(["predictions"] * 9 + ["-"]), *arguments[2:]]
    with mock.patch.multiple("natloss.scoring._reading", _FIRST_BLOCK=first, _BLOCK=later):
        done = natloss(*arguments, stdin=stdin)
    if done.status == 0:
        assert not done.err, done.err
        assert "--json" not in arguments or float(json.loads(done.out)["log_loss"]) >= 0
    else:
        assert (done.status, done.out) == (2, "") and re.fullmatch("natloss: .*\n", done.err), done
    return done.status


def work(folder, seed, deadline, statuses):
    """Runs one seed after another. At a finding it ends, and leaves its files in the folder."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("error")
    os.chdir(folder)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    pool = samples()
    while time.time() < deadline:
        seed.value += 1
        rng = random.Random(seed.value)
        arguments = write_case(rng, pool)
        Path("command").write_text(repr(arguments))
        os.ftruncate(2, 0)
        faulthandler.dump_traceback_later(LONGEST_SECONDS, exit=True, file=2)
        try:
            statuses[run(rng, arguments)] += 1
        except BaseException:  # noqa: BLE001 - a panic is no Exception
            os.write(2, traceback.format_exc().encode(errors="replace"))
        if os.fstat(2).st_size:
            os._exit(1)


def main(seconds=600, first_seed=None):
    first_seed = random.randrange(10**9) if first_seed is None else first_seed
    context, deadline, found = (
        multiprocessing.get_context("spawn"),
        time.time() + seconds,
        Counter(),
    )
    seed, statuses = context.RawValue("q", first_seed - 1), context.RawArray("q", 3)
    while time.time() < deadline:
        with tempfile.TemporaryDirectory() as folder:
            worker = context.Process(target=work, args=(folder, seed, deadline, statuses))
            worker.start()
            worker.join()
            if worker.exitcode:
                printed = Path(folder, "stderr").read_text(errors="replace").strip()
                cause = printed.rpartition("\n")[2][:100] or f"exit code {worker.exitcode}"
                found[cause] += 1
                print(
                    shutil.copytree(folder, FINDINGS / str(seed.value), dirs_exist_ok=True), cause
                )
    print(
        f"Seeds {first_seed} to {seed.value}: {statuses[0]:,} reports, {statuses[2]:,} refusals, "
        f"{found.total():,} findings."
    )
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
