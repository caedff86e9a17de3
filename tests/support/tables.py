"""For tests that write rows themselves."""

from sqlmodel import SQLModel

import opentwine.schemas.tables  # noqa: F401 (registers every table)


def table_named(name):
    mappers = SQLModel._sa_registry.mappers
    return next(each.class_ for each in mappers if each.class_.__tablename__ == name)
