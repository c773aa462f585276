"""Devices, distributed processes, Hub downloads, paths and progress events."""
