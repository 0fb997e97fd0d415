#!/bin/bash
# Lays out a CANN at ASCEND_HOME_PATH, whose include/acl is there already: install.sh VERSION CLANG.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
aclnn=$here/../../aclnn
mkdir -p "$ASCEND_HOME_PATH"/{bin,lib64,"$(uname -m)"-linux}
cd "$ASCEND_HOME_PATH"

printf 'package_name=Ascend-cann\nversion=%s\n' "$1" > "$(uname -m)-linux/ascend_all_cann_install.info"
cp -r "$aclnn/include/aclnn" include/
install "$here/msprof" bin/
printf '#!/bin/sh\nexec python3 %q %q %q "$@"\n' \
  "$here/bisheng.py" "$2" "$("$CXX" -print-sysroot)" > bin/bisheng
chmod +x bin/bisheng

library() {
  "$CXX" -std=c++17 -shared -fPIC -Iinclude -Llib64 -Wl,-z,defs,--exclude-libs,ALL \
    -Wl,-soname,"lib$1.so" -o "lib64/lib$1.so" "${@:2}"
}
library profapi -xc++ /dev/null
library nnopbase "$aclnn/nnopbase.cpp"
library runtime "$here/runtime.cpp" -ldl
library ascendcl "$aclnn/ascendcl.cpp" -lnnopbase -lruntime
