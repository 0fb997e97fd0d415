# Builds a CUDA plugin. The base is the image of cpu.Dockerfile.
ARG BASE
FROM ${BASE}

COPY cuda /opt/cuda
