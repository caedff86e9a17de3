"""Moves, backups and restores of volumes. The gate's part is in `gate/volume_work.py`."""
