"""Messages name files as the user knows them, and a terminal obeys none of their characters."""

import pytest
from torch.distributed import DistBackendError

from rainbow_padding import console
from rainbow_padding.errors import explain
from rainbow_padding.files import atomic


def test_an_error_names_the_target_and_not_its_hidden_scratch(tmp_path):
    with pytest.raises(OSError) as failure, atomic(tmp_path / "out.v1") as scratch:
        (scratch / "rows.json").write_text("")
    assert explain(failure.value) == f"{tmp_path}/out.v1/rows.json: No such file or directory."


def test_a_files_name_is_spelled_out_in_progress_lines_and_messages(capsys, monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LOG_LINES", -1)
    name = "a\x1b[2J\udcff.jsonl"
    with console.progress(f"Reading {name}", 2) as advance:
        advance(note=name)
    console.say(name)
    assert "".join(capsys.readouterr()).count(r"a\x1b[2J\xff.jsonl") == 3


def test_a_stray_argument_is_spelled_out(rainbow):
    printed = rainbow("generate", "--input", "a.txt", "b\x1b[2J.txt", status=2)
    assert r"b\x1b[2J.txt" in printed and "\x1b" not in printed


@pytest.mark.parametrize(
    ("kind", "cause", "advice"),
    [
        (
            "ncclSystemError: System call (e.g. socket, malloc) or external library call failed.",
            "Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888), "
            "error: No space left on device (28)",
            "--shm-size",
        ),
        (
            "ncclRemoteError: remote process exited or there was a network error",
            "socketPollConnect: connect to 192.0.2.7<40311> returned Connection refused",
            "NCCL_DEBUG=INFO",
        ),
        (
            "ncclSystemError: System call failed.",
            "socketProgress: Connection reset by peer",
            "NCCL_DEBUG=INFO",
        ),
        ("ncclInternalError: Internal check failed.", "", "ncclInternalError"),
    ],
)
def test_an_error_of_nccl_keeps_its_cause(kind, cause, advice):
    text = f"NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.27.5\n{kind}\nLast error:\n{cause}"
    message = explain(DistBackendError(text))
    assert cause in message and advice in message
    assert "disk is full" not in message and "has stopped" not in message


def test_a_timeout_of_nccl_is_explained():
    """The wording is that of torch's NCCLUtils.hpp."""
    assert "NCCL_DEBUG=INFO" in explain(DistBackendError("NCCL timeout in: NCCLUtils.cpp:272"))
