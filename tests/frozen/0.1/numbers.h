/* The numbers that a program may have stored, sent or switched on. */
#include <peal.h>

_Static_assert(sizeof(peal_status_t) == 4, "peal_status_t");
_Static_assert(PEAL_OK == 0, "PEAL_OK");
_Static_assert(PEAL_INVALID_ARGUMENT == 1, "PEAL_INVALID_ARGUMENT");
_Static_assert(PEAL_STALE_HANDLE == 2, "PEAL_STALE_HANDLE");
_Static_assert(PEAL_OUT_OF_RANGE == 3, "PEAL_OUT_OF_RANGE");
_Static_assert(PEAL_MISALIGNED == 4, "PEAL_MISALIGNED");
_Static_assert(PEAL_BAD_CHANNEL == 5, "PEAL_BAD_CHANNEL");
_Static_assert(PEAL_TIMED_OUT == 6, "PEAL_TIMED_OUT");
_Static_assert(PEAL_CHANNEL_FAILED == 7, "PEAL_CHANNEL_FAILED");
_Static_assert(PEAL_PEER_LOST == 8, "PEAL_PEER_LOST");
_Static_assert(PEAL_REMOTE_ACCESS == 9, "PEAL_REMOTE_ACCESS");
_Static_assert(PEAL_ABORTED == 10, "PEAL_ABORTED");
_Static_assert(PEAL_VERSION_MISMATCH == 11, "PEAL_VERSION_MISMATCH");
_Static_assert(PEAL_NOT_MAPPED == 12, "PEAL_NOT_MAPPED");
_Static_assert(PEAL_BUSY == 13, "PEAL_BUSY");
_Static_assert(PEAL_LIMIT_REACHED == 14, "PEAL_LIMIT_REACHED");
_Static_assert(PEAL_OUT_OF_MEMORY == 15, "PEAL_OUT_OF_MEMORY");
_Static_assert(PEAL_UNSUPPORTED == 16, "PEAL_UNSUPPORTED");
_Static_assert(PEAL_UNREACHABLE == 17, "PEAL_UNREACHABLE");
_Static_assert(PEAL_BAD_KEY == 18, "PEAL_BAD_KEY");
_Static_assert(PEAL_BAD_ADDRESS == 19, "PEAL_BAD_ADDRESS");
_Static_assert(PEAL_REVOKED == 20, "PEAL_REVOKED");
_Static_assert(PEAL_BAD_SETTING == 21, "PEAL_BAD_SETTING");
_Static_assert(PEAL_DRIVER == 22, "PEAL_DRIVER");
_Static_assert(PEAL_SYSTEM == 23, "PEAL_SYSTEM");
_Static_assert(PEAL_INTERNAL == 24, "PEAL_INTERNAL");

_Static_assert(sizeof(peal_memory_kind_t) == 4, "peal_memory_kind_t");
_Static_assert(PEAL_MEMORY_KIND_HOST == 0, "PEAL_MEMORY_KIND_HOST");
_Static_assert(PEAL_MEMORY_KIND_PINNED == 1, "PEAL_MEMORY_KIND_PINNED");
_Static_assert(PEAL_MEMORY_KIND_DEVICE == 2, "PEAL_MEMORY_KIND_DEVICE");
_Static_assert(PEAL_MEMORY_KIND_VMM == 3, "PEAL_MEMORY_KIND_VMM");
_Static_assert(PEAL_MEMORY_KIND_POOL == 4, "PEAL_MEMORY_KIND_POOL");
_Static_assert(PEAL_MEMORY_KIND_MANAGED == 5, "PEAL_MEMORY_KIND_MANAGED");

_Static_assert(sizeof(peal_path_t) == 4, "peal_path_t");
_Static_assert(PEAL_PATH_MAPPED == 0, "PEAL_PATH_MAPPED");
_Static_assert(PEAL_PATH_LOOPBACK == 1, "PEAL_PATH_LOOPBACK");
_Static_assert(PEAL_PATH_TCP == 2, "PEAL_PATH_TCP");
_Static_assert(PEAL_PATH_VERBS == 3, "PEAL_PATH_VERBS");
_Static_assert(PEAL_PATH_MLX5 == 4, "PEAL_PATH_MLX5");

_Static_assert(sizeof(peal_cmp_t) == 4, "peal_cmp_t");
_Static_assert(PEAL_CMP_EQ == 0, "PEAL_CMP_EQ");
_Static_assert(PEAL_CMP_NE == 1, "PEAL_CMP_NE");
_Static_assert(PEAL_CMP_GT == 2, "PEAL_CMP_GT");
_Static_assert(PEAL_CMP_GE == 3, "PEAL_CMP_GE");
_Static_assert(PEAL_CMP_LT == 4, "PEAL_CMP_LT");
_Static_assert(PEAL_CMP_LE == 5, "PEAL_CMP_LE");

_Static_assert(sizeof(peal_signal_op_t) == 4, "peal_signal_op_t");
_Static_assert(PEAL_SIGNAL_OP_SET == 0, "PEAL_SIGNAL_OP_SET");
_Static_assert(PEAL_SIGNAL_OP_ADD == 1, "PEAL_SIGNAL_OP_ADD");

_Static_assert(sizeof(peal_list_protocol_t) == 4, "peal_list_protocol_t");
_Static_assert(PEAL_LIST_PROTOCOL_BATCH == 1, "PEAL_LIST_PROTOCOL_BATCH");
_Static_assert(PEAL_LIST_PROTOCOL_PER_ELEMENT == 2, "PEAL_LIST_PROTOCOL_PER_ELEMENT");
_Static_assert(PEAL_LIST_PROTOCOL_EMULATION == 3, "PEAL_LIST_PROTOCOL_EMULATION");

_Static_assert(sizeof(peal_log_level_t) == 4, "peal_log_level_t");
_Static_assert(PEAL_LOG_LEVEL_OFF == 0, "PEAL_LOG_LEVEL_OFF");
_Static_assert(PEAL_LOG_LEVEL_ERROR == 1, "PEAL_LOG_LEVEL_ERROR");
_Static_assert(PEAL_LOG_LEVEL_WARN == 2, "PEAL_LOG_LEVEL_WARN");
_Static_assert(PEAL_LOG_LEVEL_INFO == 3, "PEAL_LOG_LEVEL_INFO");
_Static_assert(PEAL_LOG_LEVEL_DEBUG == 4, "PEAL_LOG_LEVEL_DEBUG");
_Static_assert(PEAL_LOG_LEVEL_TRACE == 5, "PEAL_LOG_LEVEL_TRACE");

_Static_assert(sizeof(peal_mode_t) == 4, "peal_mode_t");
_Static_assert(PEAL_MODE_NO == 0, "PEAL_MODE_NO");
_Static_assert(PEAL_MODE_YES == 1, "PEAL_MODE_YES");
_Static_assert(PEAL_MODE_TRY == 2, "PEAL_MODE_TRY");

_Static_assert(sizeof(peal_sharing_t) == 4, "peal_sharing_t");
_Static_assert(PEAL_SHARING_NONE == 0, "PEAL_SHARING_NONE");
_Static_assert(PEAL_SHARING_FD == 1, "PEAL_SHARING_FD");
_Static_assert(PEAL_SHARING_FABRIC == 2, "PEAL_SHARING_FABRIC");

_Static_assert(PEAL_DEFER == 1, "PEAL_DEFER");
_Static_assert(PEAL_NO_IMMEDIATE_COMPLETION == 2, "PEAL_NO_IMMEDIATE_COMPLETION");
_Static_assert(PEAL_FOREVER == UINT64_MAX, "PEAL_FOREVER");
_Static_assert(PEAL_ALL_CHANNELS == UINT32_MAX, "PEAL_ALL_CHANNELS");
_Static_assert(sizeof(peal_local_t) == 16, "peal_local_t");
_Static_assert(sizeof(peal_remote_t) == 16, "peal_remote_t");
_Static_assert(sizeof(peal_peer_t) == 16, "peal_peer_t");
_Static_assert(sizeof(peal_group_t) == 16, "peal_group_t");
