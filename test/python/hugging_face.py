"""transformers, which the tests take as the reference for what it defines."""

import importlib
import importlib.util

import pytest
from conftest import lacking


@pytest.fixture
def model_code(torch):
    """Gives the module that has a model's classes, its config among them."""
    if not importlib.util.find_spec("transformers"):
        lacking("transformers is not installed")
    return lambda name: importlib.import_module(f"transformers.models.{name}.modeling_{name}")
