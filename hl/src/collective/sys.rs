//! NCCL's types and constants.

crate::bindings! {
    like cudarc::nccl::sys;
    handles {
        cudaStream_t,
        ncclComm_t,
    }
    aliases {}
    constants {}
    enums {
        ncclDataType_t {
            ncclInt8 = 0,
            ncclUint8 = 1,
            ncclInt32 = 2,
            ncclInt64 = 4,
            ncclFloat16 = 6,
            ncclFloat32 = 7,
            ncclBfloat16 = 9,
        }
        ncclRedOp_t {
            ncclSum = 0,
            ncclMax = 2,
            ncclMin = 3,
        }
        ncclResult_t {
            ncclRemoteError = 6,
            ncclInProgress = 7,
        }
    }
    structs {
        ncclConfig_t {
            size: usize,
            magic: u32,
            version: u32,
            blocking: i32,
            cgaClusterSize: i32,
            minCTAs: i32,
            maxCTAs: i32,
            netName: *const std::ffi::c_char,
            splitShare: i32,
        }
        ncclUniqueId { internal: [std::ffi::c_char; 128], }
    }
}
