"""Schedules for an optimizer's rate and its other values, and the driver that owns them."""
