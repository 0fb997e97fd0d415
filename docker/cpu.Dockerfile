# Builds the core wheel, and is the base of the CUDA images. ci/build/images.py makes the context.
# The base gives only Python and a shell: the compiler is conda-forge's, whatever the base.
ARG BASE=quay.io/pypa/manylinux_2_28
FROM ${BASE}

ENV PATH=/opt/python/cp311-cp311/bin:${PATH}
COPY wheels /opt/wheels
RUN python -m pip install --no-cache-dir --no-index --no-deps /opt/wheels/*.whl
COPY compiler /opt/compiler
