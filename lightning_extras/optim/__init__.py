"""Optimizers, schedules, parameter groups, and several optimizers as one."""
