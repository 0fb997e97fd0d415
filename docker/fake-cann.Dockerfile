# Takes the place of Huawei's images in a rehearsal. It holds no CANN, and what it builds cannot run
# on an NPU. The base is the image of cpu.Dockerfile.
ARG BASE
FROM ${BASE}

COPY clang /opt/clang

# As in manylinux, only the C++ compiler's own -lstdc++ gives a library that older systems load.
RUN shopt -s globstar && rm /opt/compiler/**/libstdc++.so \
    && ln -s /opt/compiler/bin/*-g++ /opt/compiler/bin/toolset-g++

ENV ASCEND_HOME_PATH=/usr/local/Ascend/cann \
    CXX=/opt/compiler/bin/toolset-g++
ENV PATH=${ASCEND_HOME_PATH}/bin:${PATH} \
    LD_LIBRARY_PATH=${ASCEND_HOME_PATH}/lib64
COPY acl ${ASCEND_HOME_PATH}/include/acl
COPY emulators /opt/emulators
RUN bash /opt/emulators/cann/fake_toolkit/install.sh 9.0.0 /opt/clang/bin/clang
