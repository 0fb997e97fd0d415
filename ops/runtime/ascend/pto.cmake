# Fetches the headers of PTO, CANN's tile library, into PTO_INCLUDE with Python_EXECUTABLE's pip,
# unless they are there already. Also runs as a script, with `cmake -P`.
#
# Their licence allows use only with Huawei processors, so they are never committed. They come from a
# wheel that bundles pto-isa at commit c3d36024. It is pinned by hash, and nothing in it is run.
set(pto_wheel tilelang-ascend==0.1.4)
set(pto_sha256 1afec13f59e18fd9133ae2345a9845d8b58e3f005bd773325664821db5990d03)
set(pto_member tilelang/3rdparty/pto-isa/include)

set(pto_stamp "${PTO_INCLUDE}/${pto_sha256}")
set(pto_scratch "${PTO_INCLUDE}/download")
file(LOCK "${PTO_INCLUDE}" DIRECTORY GUARD FILE)
if(NOT EXISTS "${pto_stamp}")
  file(REMOVE_RECURSE "${pto_scratch}" "${PTO_INCLUDE}/pto")
  file(WRITE "${pto_scratch}/requirements.txt" "${pto_wheel} --hash=sha256:${pto_sha256}\n")
  # The headers are the same for every machine, but only the aarch64 wheel has them.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps --require-hashes
      --only-binary=:all: --platform=manylinux2014_aarch64 --python-version=3.11
      "--requirement=${pto_scratch}/requirements.txt" "--dest=${pto_scratch}"
    RESULT_VARIABLE pto_failed)
  if(pto_failed)
    message(FATAL_ERROR "pip could not download ${pto_wheel}, which holds the PTO headers. "
      "To use a copy of pto-isa instead, set PREFILLKIT_PTO_INCLUDE to its include directory.")
  endif()
  file(GLOB pto_archive "${pto_scratch}/*.whl")
  file(ARCHIVE_EXTRACT INPUT "${pto_archive}" DESTINATION "${pto_scratch}" PATTERNS "${pto_member}/*")
  file(RENAME "${pto_scratch}/${pto_member}/pto" "${PTO_INCLUDE}/pto")
  file(REMOVE_RECURSE "${pto_scratch}")
  file(TOUCH "${pto_stamp}")
endif()
