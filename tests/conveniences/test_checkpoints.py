"""A checkpoint belongs to one run, and is never lost."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import curvax as cx
from curvax._conveniences import migration
from curvax._conveniences.fingerprints import fingerprint
from curvax._conveniences.stepping import Stepper
from tests.conveniences.runs import (
    ADAM,
    DATA,
    OLD_FOLDER,
    OLD_RUNS,
    X,
    fit,
    layer,
    other_points,
    train_layer,
)

SINE, LAYER = np.sin(3 * X), np.zeros((2, 4))


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def header_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("header.json"))


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def old_file(name, folder):
    return Path(shutil.copy(OLD_FOLDER / f"{name}.zip", folder))


def assert_refused(path, match, **kwargs):
    content = path.read_bytes()
    with pytest.raises(ValueError, match=match):
        train_layer(checkpoint=path, max_steps=30, **kwargs)
    assert path.read_bytes() == content and names_in(path.parent) == {path.name}


def test_a_failed_write_loses_no_work(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.warns(RuntimeWarning, match="not written"):
        assert_allclose(fit(checkpoint=tmp_path / "run").value, [3, 1.5])
    assert not names_in(tmp_path)


def test_an_error_in_a_callback_loses_no_work(tmp_path):
    def callback(run):
        return 1 / (3 - len(run.history["step"])) < 0

    with pytest.raises(ZeroDivisionError):
        fit(callback=callback, checkpoint=tmp_path / "run")
    assert cx.load_checkpoint(tmp_path / "run", jnp.zeros(2))[1]["step"] == [1, 2, 3]


def test_a_kill_during_a_write_leaves_the_previous_checkpoint(tmp_path):
    program = """
import os, sys, curvax, equinox, jax.numpy as jnp, optimistix
serialise, calls = equinox.tree_serialise_leaves, []

def dying(file, tree):
    serialise(file, tree)
    calls.append(None)
    if len(calls) == 5:
        os.kill(os.getpid(), 9)

equinox.tree_serialise_leaves = dying
curvax.train(
    lambda y, _: y**2 - 2, optimistix.GradientDescent(0.1, 0, 0), jnp.ones(2),
    checkpoint=sys.argv[1], checkpoint_seconds=0,
)
"""
    path = tmp_path / "run"
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -9
    assert cx.load_checkpoint(path, jnp.zeros(2, "float32"))[1]["step"] == [1]
    # The dead run holds no lock, and the next one clears away what it left.
    assert len(names_in(tmp_path)) == 3
    start, solver = np.ones(2, "float32"), optx.GradientDescent(0.1, 0, 0)
    with jax.enable_x64(False):
        run = fit(
            solver, lambda y, _: y**2 - 2, start, None, checkpoint=path, max_steps=3
        )
    assert run.history["step"] == [1, 2, 3] and names_in(tmp_path) == {"run"}


def test_a_wrong_file_is_named_and_left_alone(tmp_path):
    path = tmp_path / "run"
    fit(max_steps=2, checkpoint=path)
    whole = path.read_bytes()

    def refused(content, match, **kwargs):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=match):
            fit(checkpoint=path, **kwargs)
        assert path.read_bytes() == content

    for size in 0, 100, len(whole) - 10:
        refused(whole[:size], "truncated")
    flipped = bytearray(whole)
    flipped[whole.index(b"\x93NUMPY") + 130] ^= 1
    refused(bytes(flipped), "damaged")
    refused(whole, r"float64\[2\] there and float64\[3\] here", start=(1.0, 1.0, 1.0))
    refused(whole, "the loss at its start", data=DATA + 1)
    refused(whole, "its solver is HFNGD", solver=optx.GaussNewton(0, 0))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.json", json.dumps({"format": 3}))
    refused(path.read_bytes(), "Upgrade curvax")


def test_a_second_run_is_refused_by_any_name_and_the_file_is_always_whole(tmp_path):
    path, link, seen = tmp_path / "run", tmp_path / "link", []
    link.symlink_to(path)

    def intrude(run):
        for name in path, link:
            with pytest.raises(ValueError, match="in use by another run"):
                train_layer(checkpoint=name, checkpoint_seconds=0)
        if path.exists():
            seen.append(cx.load_checkpoint(link, LAYER)[1]["step"][-1])

    train_layer(checkpoint=link, checkpoint_seconds=0, callback=intrude, max_steps=5)
    assert seen == [1, 2, 3, 4] and link.is_symlink() and not path.is_symlink()
    assert names_in(tmp_path) == {"run", "link"}
    assert len(train_layer(checkpoint=path, max_steps=6).history["step"]) == 6


def test_a_file_system_without_locks_still_takes_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock.FileLock, "acquire", failing(errno.ENOLCK))
    with pytest.warns(RuntimeWarning, match="cannot be locked"):
        run = train_layer(checkpoint=tmp_path / "run", max_steps=3)
    assert_array_equal(cx.load_checkpoint(tmp_path / "run", LAYER)[0], run.value)


def test_a_change_of_folder_does_not_move_the_checkpoint(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    train_layer(
        checkpoint="run", max_steps=2, callback=lambda _: os.chdir(tmp_path / "other")
    )
    assert names_in(tmp_path) == {"run", "other"} and not names_in(tmp_path / "other")


# At the start, each of these has the loss of the stored run.
OTHER_RUNS = {
    "another sign": {"values": -SINE},
    "one other sign": {"values": np.where(np.arange(20) == 7, -SINE, SINE)},
    "values in another order": {"values": np.roll(SINE, 1)},
    "other points": {"x": 2 * X},
    "nearly the same points": {"x": X * (1 + 1e-4)},
    "another model": {"fn": lambda p, data: layer(p * jnp.array([[1.0], [2]]), data)},
    "a penalty": {"fn": lambda p, data: (layer(p, data), p[1])},
    "another seed": {"seed": 1},
    "other values to redraw": {
        "values": -SINE,
        "resample": lambda key: (other_points(key)[0], -other_points(key)[1]),
        "resample_every": 8,
    },
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", OTHER_RUNS)
def test_another_problem_with_the_same_first_loss_is_refused(name, version, tmp_path):
    path = old_file("redrawn" if "redraw" in name else "optax", tmp_path)
    if version == 2:
        path.unlink()
        train_layer(checkpoint=path, max_steps=20)
    match = "another `y0`" if name == "another seed" else "other residuals"
    assert_refused(path, match, **OTHER_RUNS[name])


def test_another_optimiser_is_refused(tmp_path):
    sgd = optx.OptaxMinimiser(optax.sgd(0.1), 0, 0)
    assert_refused(old_file("optax", tmp_path), "absent here", solver=sgd)


def test_a_run_goes_on_from_its_own_model(tmp_path):
    first = fit(checkpoint=tmp_path / "run", max_steps=1)
    fit(checkpoint=tmp_path / "run", start=first.value, max_steps=2)
    run = fit(checkpoint=tmp_path / "run")
    assert run.history["loss"][0] == first.loss
    assert_allclose(run.value, [3, 1.5])


def test_a_converged_run_resumes_where_numbers_are_rounded_otherwise(tmp_path):
    first = fit(checkpoint=tmp_path / "run")
    old = old_file("finished", tmp_path)
    rounded = {"data": DATA * (1 + 4e-16), "start": (1 + 4e-16, 1.0)}
    assert fit(checkpoint=tmp_path / "run", **rounded).history == first.history
    assert fit(checkpoint=old, **rounded).history == header_of(old)["history"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [1, 40, 5000])
def test_a_fingerprint_sees_one_row_and_not_rounding(rows, dtype):
    def weighted(y, data):
        x, values, weights = data
        return weights * (y[0] * jnp.exp(y[1] * x) + y[2] - values)

    stepper, eps = Stepper(weighted, ADAM, {}, False), np.finfo(dtype).eps
    random = np.random.default_rng(0)
    for case in range(40):
        y, x = random.uniform(1, 2, 3), random.uniform(-1, 1, rows)
        y[2] *= 100 ** (case % 2)
        noise = random.normal(size=rows) * 0.01 * (case % 4 < 2)
        values = y[0] * np.exp(y[1] * x) + y[2] + noise
        weights = np.where(np.arange(rows) < rows // 4, 1e6, 1)

        def taken(values, y=y, x=x, weights=weights):
            data = [part.astype(dtype) for part in (x, values, weights)]
            return fingerprint(stepper, jnp.asarray(y, dtype), data)

        stored = taken(values)
        assert stored.matches(taken(values * (1 + eps * random.uniform(-2, 2, rows))))
        values[-1] *= 1 + 10 * eps**0.5
        assert not stored.matches(taken(values))


def test_other_settings_and_no_steps_left_give_the_stored_loss(tmp_path):
    path, data = tmp_path / "run", DATA + 0.1 * np.cos(np.arange(30))
    first = fit(data=data, checkpoint=path)
    content, steps = path.read_bytes(), len(first.history["step"])
    run = fit(cx.HFNGD(rtol=1e-12), data=data, checkpoint=path, max_steps=steps)
    assert (first.reason, run.reason) == ("solver", "max_steps")
    assert_allclose(run.loss, first.loss, rtol=1e-12)
    assert_array_equal(run.value, first.value)
    assert path.read_bytes() == content


def test_a_verdict_holds_for_equal_settings_alone(tmp_path):
    def steps(tolerance):
        solver = optx.OptaxMinimiser(optax.sgd(0.01), 0, jnp.array(tolerance))
        return len(
            train_layer(solver=solver, checkpoint=tmp_path / "run").history["step"]
        )

    assert steps(0.1) == steps(0.1) < steps(0.01)


def test_moments_in_bfloat16_resume_exactly(tmp_path):
    train_layer(checkpoint=tmp_path / "run", max_steps=20)
    whole = train_layer(max_steps=30)
    resumed = train_layer(checkpoint=tmp_path / "run", max_steps=30)
    assert resumed.history["loss"] == whole.history["loss"]
    old = train_layer(checkpoint=old_file("optax", tmp_path), max_steps=30)
    assert_allclose(old.value, whole.value, rtol=1e-2)
    assert old.state.opt_state[0].count == 30


@pytest.mark.parametrize("name", [name for name in OLD_RUNS if name != "finished"])
def test_a_run_of_format_1_opens_resumes_and_gets_better(name, tmp_path):
    (train, steps), path = OLD_RUNS[name], old_file(name, tmp_path)
    header = header_of(path)
    stored = train(max_steps=steps, checkpoint=path)
    assert stored.history == header["history"] and header["format"] == 1
    assert_allclose(stored.loss, header["best_loss"])
    value, history = cx.load_checkpoint(path, stored.value)
    jax.tree.map(assert_array_equal, value, stored.value)
    assert history == header["history"]

    train(max_steps=steps + 1, checkpoint=path)
    assert header_of(path)["format"] == 2
    run = train(max_steps=20 * steps, checkpoint=path)
    for column, before in history.items():
        assert run.history[column][:steps] == before
    assert run.loss < header["best_loss"] / (5 if name == "redrawn" else 10)
    if "num_products" in history:
        assert run.state.steps == len(run.history["step"])
        assert np.all(np.diff(run.history["num_products"]) >= 0)


def test_a_finished_run_of_format_1_stays_finished(tmp_path):
    path = old_file("finished", tmp_path)
    content, run = path.read_bytes(), fit(checkpoint=path)
    assert run.result == optx.RESULTS.successful and path.read_bytes() == content
    assert run.history == header_of(path)["history"]
    assert run.loss == run.state.stats["loss"] == run.history["loss"][-1]
    assert_allclose(run.value, [3, 1.5])


@pytest.mark.parametrize(("seed", "every"), [(1, 8), (0, 50)])
def test_format_1_resumes_on_other_draws(seed, every, tmp_path):
    run = train_layer(
        checkpoint=old_file("redrawn", tmp_path),
        max_steps=400,
        resample=other_points,
        resample_every=every,
        key=jax.random.key(seed),
    )
    assert min(run.history["loss"]) < run.history["loss"][19] / 10
    assert run.validation_loss < run.history["validation"][20] / 5


def test_a_new_revision_of_the_state_needs_no_new_format(tmp_path, monkeypatch):
    path = tmp_path / "run"
    first = fit(checkpoint=path, max_steps=2)
    monkeypatch.setitem(migration._LINEAGES, cx.HFNGD, migration._Lineage(99, {}))
    run = fit(checkpoint=path)
    assert run.history["loss"][:2] == first.history["loss"]
    assert run.state.steps == len(run.history["step"])
    assert_allclose(run.value, [3, 1.5])


def test_sigterm_saves_the_run_and_then_ends_the_process(tmp_path):
    program = """
import signal, sys, curvax, jax.numpy as jnp, optimistix

def callback(run):
    if len(run.history["step"]) == 7:
        signal.raise_signal(signal.SIGTERM)

curvax.train(
    lambda y, _: y**2 - 2, optimistix.GradientDescent(0.01, 0, 0), jnp.ones(2),
    checkpoint=sys.argv[1], callback=callback,
)
"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path / "run"])
    assert ended.returncode == -signal.SIGTERM and names_in(tmp_path) == {"run"}
    _, history = cx.load_checkpoint(tmp_path / "run", jnp.zeros(2, "float32"))
    assert history["step"][-1] == 7


def test_a_programs_own_sigterm_handler_runs_after_the_save(tmp_path):
    path, saved = tmp_path / "run", []

    def handler(*_):
        saved.append(cx.load_checkpoint(path, LAYER)[1]["step"][-1])

    def callback(run):
        if len(run.history["step"]) == 3:
            signal.raise_signal(signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        run = train_layer(checkpoint=path, callback=callback)
        assert signal.getsignal(signal.SIGTERM) is handler
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        deaf = train_layer(checkpoint=tmp_path / "deaf", callback=callback, max_steps=5)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (run.reason, saved, deaf.reason) == ("interrupt", [3], "max_steps")


def test_a_run_in_another_thread_is_saved(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(
            train_layer, checkpoint=tmp_path / "run", max_steps=3
        ).result()
    assert cx.load_checkpoint(tmp_path / "run", LAYER)[1] == run.history


def test_two_processes_train_apart_and_then_together(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("two_processes.py"), address]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen([*command, index, tmp_path], env=environment) for index in "01"
    ]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert names_in(tmp_path) == {"0", "1", "shared"}
    for name, steps, root in ("0", 40, 1), ("1", 50, 2), ("shared", 45, 3.5):
        value, history = cx.load_checkpoint(tmp_path / name, jnp.zeros((), "float32"))
        assert len(history["step"]) == steps
        assert_allclose(value, root, rtol=1e-3)
