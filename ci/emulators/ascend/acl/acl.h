// The part of CANN's runtime that the host code calls. runtime.cpp imitates it.
#pragma once

#include <cstdint>

using aclError = int;
constexpr aclError ACL_SUCCESS = 0;
enum aclrtDevAttr { ACL_DEV_ATTR_AICORE_CORE_NUM = 101 };
enum aclrtLastErrLevel { ACL_RT_THREAD_LEVEL = 0 };

aclError aclrtGetDevice(int32_t* device);
const char* aclrtGetSocName();
aclError aclrtGetDeviceInfo(uint32_t device, aclrtDevAttr attribute, int64_t* value);
aclError aclrtGetHardwareSyncAddr(void** address);
aclError aclrtPeekAtLastError(aclrtLastErrLevel level);
aclError aclrtGetLastError(aclrtLastErrLevel level);
const char* aclGetRecentErrMsg();
