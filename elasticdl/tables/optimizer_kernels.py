"""Keras's update rules in float32, operation for operation, on records of values and slots."""

from collections.abc import Callable, Sequence

import numpy as np
from numba import float32, float64, int64, uint64

from elasticdl.errors import InputError
from elasticdl.job.model_info import Optimizer, Table
from elasticdl.tables.jit import AHEAD, helper, kernel, reads, writes
from elasticdl.tables.optimizers import options_of, refusal
from elasticdl.tables.row_kernels import prefetch_row

ONLY_ROW = np.zeros(1, np.int64)  # the dense weights are a single long record
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal

# Each kernel takes the records, which of them to update, their gradients and its constants.
_rule = kernel(writes(float32, 2), reads(int64), reads(float32, 2), reads(float32))


@helper
def _row(records: np.ndarray, rows: np.ndarray, i: int) -> int:
    if i + AHEAD < len(rows):
        prefetch_row(records, rows[i + AHEAD], records.shape[1])
    return uint64(rows[i])


@helper
def _flushed(average: float) -> float:
    """With no gradient it would decay into subnormal numbers, which are slow, and stay there."""
    return float32(0) if abs(average) < _SMALLEST_NORMAL else average


@kernel(writes(float32, 2), reads(int64), int64, int64, float32, float32)
def _decay(
    records: np.ndarray, rows: np.ndarray, start: int, stop: int, decay: float, rate: float
) -> None:
    for i in range(len(rows)):
        row = _row(records, rows, i)
        for j in range(uint64(start), uint64(stop)):
            records[row, j] -= records[row, j] * decay * rate


@_rule
def _sgd(records: np.ndarray, rows: np.ndarray, gradients: np.ndarray, given: np.ndarray) -> None:
    rate, momentum, nesterov = given[0], given[1], given[2]
    dim = uint64(gradients.shape[1])
    for i in range(len(rows)):
        row = _row(records, rows, i)
        if momentum == 0:
            for j in range(dim):
                records[row, j] -= gradients[i, j] * rate
            continue
        for j in range(dim):
            change = gradients[i, j] * rate
            speed = _flushed(records[row, dim + j] * momentum - change)
            records[row, dim + j] = speed
            records[row, j] += speed * momentum - change if nesterov else speed


@_rule
def _adagrad(
    records: np.ndarray, rows: np.ndarray, gradients: np.ndarray, given: np.ndarray
) -> None:
    rate, epsilon = given[0], given[1]
    dim = uint64(gradients.shape[1])
    for i in range(len(rows)):
        row = _row(records, rows, i)
        for j in range(dim):
            gradient = gradients[i, j]
            accumulator = records[row, dim + j] + gradient * gradient
            records[row, dim + j] = accumulator
            records[row, j] -= rate * gradient / np.sqrt(accumulator + epsilon)


@_rule
def _adam(records: np.ndarray, rows: np.ndarray, gradients: np.ndarray, given: np.ndarray) -> None:
    alpha, gain_1, gain_2, epsilon, amsgrad = given[0], given[1], given[2], given[3], given[4]
    dim = uint64(gradients.shape[1])
    velocities = dim + dim
    divisors = velocities + dim if amsgrad else velocities
    for i in range(len(rows)):
        row = _row(records, rows, i)
        for j in range(dim):
            gradient = gradients[i, j]
            mean, velocity = records[row, dim + j], records[row, velocities + j]
            records[row, dim + j] = _flushed(mean + (gradient - mean) * gain_1)
            velocity += (gradient * gradient - velocity) * gain_2
            records[row, velocities + j] = _flushed(velocity)
        if amsgrad:
            for j in range(dim):
                if records[row, velocities + j] > records[row, divisors + j]:
                    records[row, divisors + j] = records[row, velocities + j]
        for j in range(dim):
            divisor = np.sqrt(records[row, divisors + j]) + epsilon
            records[row, j] -= records[row, dim + j] * alpha / divisor


@_rule
def _rmsprop(
    records: np.ndarray, rows: np.ndarray, gradients: np.ndarray, given: np.ndarray
) -> None:
    rate, rho, gain, epsilon = given[0], given[1], given[2], given[3]
    momentum, centered = given[4], given[5]
    dim = uint64(gradients.shape[1])
    speeds = dim + dim
    averages = speeds + dim if momentum else speeds
    for i in range(len(rows)):
        row = _row(records, rows, i)
        for j in range(dim):
            gradient = gradients[i, j]
            variance = _flushed(rho * records[row, dim + j] + gain * (gradient * gradient))
            records[row, dim + j] = variance
            if centered:
                average = _flushed(rho * records[row, averages + j] + gain * gradient)
                records[row, averages + j] = average
                variance -= average * average
            change = rate * gradient / np.sqrt(variance + epsilon)
            if momentum:
                change = _flushed(change + momentum * records[row, speeds + j])
                records[row, speeds + j] = change
            records[row, j] -= change


@helper
def _power(base: float, exponent: float) -> float:
    return np.sqrt(base) if exponent == 0.5 else float32(float64(base) ** float64(exponent))


@_rule
def _ftrl(records: np.ndarray, rows: np.ndarray, gradients: np.ndarray, given: np.ndarray) -> None:
    rate, exponent, l1, twice_l2, shrinkage = given[0], given[1], given[2], given[3], given[4]
    dim = uint64(gradients.shape[1])
    linears = dim + dim
    for i in range(len(rows)):
        row = _row(records, rows, i)
        for j in range(dim):
            gradient, value, before = gradients[i, j], records[row, j], records[row, dim + j]
            after = before + gradient * gradient
            scale = _power(after, exponent)
            drift = (scale - _power(before, exponent)) / rate * value
            linear = records[row, linears + j] + (gradient + shrinkage * value - drift)
            clipped = l1 if linear > l1 else -l1 if linear < -l1 else linear
            records[row, j] = (clipped - linear) / (scale / rate + twice_l2)
            records[row, dim + j] = after
            records[row, linears + j] = linear


class KernelUpdater:
    def __init__(self, optimizer: Optimizer, decayed: Sequence[tuple[int, int]]) -> None:
        """`decayed` has the ranges of the dense values that weight decay applies to."""
        if reason := refusal(optimizer):
            raise InputError(reason)
        self.state = np.zeros(0)
        self._optimizer, self._decayed = optimizer, decayed
        self._weight_decay = options_of(optimizer)["weight_decay"]

    def update_rows(
        self,
        table: Table,
        records: np.ndarray,
        rows: np.ndarray,
        gradients: np.ndarray,
        rate: float,
        step: int,
    ) -> None:
        self._update(records, rows, gradients, [(0, table.dim)] * table.weight_decay, rate, step)

    def update_dense(
        self, vectors: np.ndarray, gradient: np.ndarray, rate: float, step: int
    ) -> None:
        self._update(vectors.reshape(1, -1), ONLY_ROW, gradient[None], self._decayed, rate, step)

    def _update(
        self,
        records: np.ndarray,
        rows: np.ndarray,
        gradients: np.ndarray,
        decayed: Sequence[tuple[int, int]],
        rate: float,
        step: int,
    ) -> None:
        for start, stop in decayed if self._weight_decay else ():
            _decay(records, rows, start, stop, self._weight_decay, rate)
        step += self._optimizer.earlier_steps
        rule, constants = _prepare(self._optimizer, np.float32(rate), step)
        # Ftrl divides by the rate, and a warm-up schedule starts at zero.
        if rate != 0 or rule is not _ftrl:
            rule(records, rows, gradients, np.array(constants, np.float32))


def _prepare(
    optimizer: Optimizer, rate: np.float32, step: int
) -> tuple[Callable[..., None], list[float | np.floating]]:
    option = options_of(optimizer)
    match optimizer.name:
        case "SGD":
            return _sgd, [rate, option["momentum"], option["nesterov"]]
        case "Adagrad":
            return _adagrad, [rate, option["epsilon"]]
        case "Adam" | "AdamW":
            betas = option["beta_1"], option["beta_2"]
            first, second = (np.float32(float(np.float32(beta)) ** (step + 1)) for beta in betas)
            alpha = rate * np.sqrt(1 - second) / (1 - first)
            return _adam, [alpha, 1 - betas[0], 1 - betas[1], option["epsilon"], option["amsgrad"]]
        case "RMSprop":
            rho, extras = option["rho"], [option["momentum"], option["centered"]]
            return _rmsprop, [rate, rho, 1 - rho, option["epsilon"], *extras]
    l2 = option["l2_regularization_strength"] + (option["beta"] / (2 * rate) if rate else 0)
    return _ftrl, [
        rate,
        -option["learning_rate_power"],
        option["l1_regularization_strength"],
        2 * l2,
        2 * option["l2_shrinkage_regularization_strength"],
    ]
