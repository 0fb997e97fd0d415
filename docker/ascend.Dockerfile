# Builds a CANN plugin. The base is a manylinux image that holds CANN and sets ASCEND_HOME_PATH.
ARG BASE=quay.io/ascend/manylinux:9.1.0-910b-manylinux_2_34-py3.12
FROM ${BASE}

RUN command -v bisheng || { echo "The base image has no bisheng, CANN's compiler." >&2; exit 1; }

# CANN's Python packages are not wanted in the build.
ENV PYTHONPATH=""
COPY wheels /opt/wheels
RUN /opt/python/cp311-cp311/bin/python -m pip install --no-cache-dir --no-index --no-deps \
    /opt/wheels/*.whl
