"""What the autoscaler, the rebalancer and cron schedules keep between their runs."""

from typing import Any

from sqlalchemy import BigInteger, Double, Index, Integer
from sqlmodel import SQLModel

from . import columns as c


class MetricSource(SQLModel, table=True):
    """A Prometheus that jobs may query."""

    __tablename__ = "metric_sources"

    name: str = c.key()
    url: str = c.required()
    # If the address has a password, this is all of it, and `url` lacks the password.
    sealed_url: str | None = c.optional()
    author: str = c.words()
    created_at: float = c.time_of_insert()


class PushedValue(SQLModel, table=True):
    __tablename__ = "pushed_values"

    job: str = c.key()
    name: str = c.key()
    value: float = c.real()
    measured_at: float = c.real()


class DemandSlot(SQLModel, table=True):
    """The largest demand of five minutes. A job that changes its metric starts a new `series`."""

    __tablename__ = "demand_slots"

    job: str = c.key()
    series: str = c.key()
    slot: int = c.key(BigInteger)
    demand: float = c.real()


class Autoscaler(SQLModel, table=True):
    """A job's latest decision."""

    __tablename__ = "autoscalers"

    job: str = c.key()
    count: int = c.number()
    reason: str = c.words()
    demand: float | None = c.optional(Double)
    decided_at: float = c.real()
    # Where its pool lends: the count that the forecast calls for before a recall could finish.
    peak: int | None = c.optional(BigInteger)
    # A `planning.autoscale.State`.
    state: dict[str, Any] = c.mapping()


class ScalingPoint(SQLModel, table=True):
    """A decision, for the job's chart. Of older ones, only the `lasting` are kept."""

    __tablename__ = "scaling_points"

    job: str = c.key()
    at: float = c.key(Double)
    count: int = c.number()
    demand: float | None = c.optional(Double)
    forecast: float | None = c.optional(Double)
    lasting: bool = c.flag()


class CronFiring(SQLModel, table=True):
    """The workflow run that last fired a job's schedule, so that a retry fires nothing."""

    __tablename__ = "cron_firings"

    job: str = c.key()
    run_id: str = c.required()


class PowerReading(SQLModel, table=True):
    __tablename__ = "power_readings"

    host: str = c.key()
    watts: float = c.real()
    measured_at: float = c.real()


class PowerCap(SQLModel, table=True):
    __tablename__ = "power_limits"

    # rack or power_domain.
    level: str = c.key()
    name: str = c.key()
    # Empty: the limit holds for each rack or power domain of that name.
    datacenter: str = c.key()
    watts: float = c.real()


class RebalanceMove(SQLModel, table=True):
    """A move that was asked for within the last hour. The move budget counts these."""

    __tablename__ = "rebalance_moves"
    __table_args__ = (Index("rebalance_moves_by_time", "at"),)

    id: int = c.serial_key()
    at: float = c.time_of_insert()
    job: str = c.required()
    index: int = c.required(Integer)
