"""What a view can reach during a request."""

from flask import current_app, g

from onnxray.registry import Access, Catalog, Registry


def current_registry() -> Registry:
    registry: Registry = current_app.extensions["onnxray.registry"]
    return registry


def current_access() -> Access:
    """Set by the guard before any view that is not public."""
    access: Access = g.access
    return access


def current_catalog() -> Catalog:
    return Catalog(current_registry(), current_access())


def request_id() -> str:
    return str(g.request_id)
