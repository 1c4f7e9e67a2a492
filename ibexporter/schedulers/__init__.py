"""Finds the jobs on a node and their processes. Nothing here knows of RDMA."""

from ibexporter.schedulers import flux, kubernetes, lsf, pbs, slurm

SCHEDULERS = (slurm.SLURM, pbs.PBS, pbs.TORQUE, lsf.LSF, flux.FLUX, kubernetes.KUBERNETES)
