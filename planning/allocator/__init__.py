"""Chooses hosts for tasks. Pure: it needs no server and no database."""

from .allocate import allocate
from .explain import explain
from .fleet import Fleet
from .model import Allocation, Choice, Demand, Host, Shape

__all__ = ["Allocation", "Choice", "Demand", "Fleet", "Host", "Shape", "allocate", "explain"]
