//! The driver's types and constants. Their values and layouts are the same from CUDA 12.1 to 13.

crate::bindings! {
    like cudarc::driver::sys;
    handles {
        CUcontext,
        CUevent,
        CUfunction,
        CUgraph,
        CUgraphExec,
        CUgraphNode,
        CUmemoryPool,
        CUmodule,
        CUstream,
    }
    aliases {
        CUdevice = i32,
        CUdeviceptr = u64,
        CUstreamCaptureStatus = u32,
    }
    constants {
        CU_MEMHOSTALLOC_DEVICEMAP = 2,
        CU_MEMHOSTALLOC_PORTABLE = 1,
    }
    enums {
        CUctx_flags { CU_CTX_SCHED_BLOCKING_SYNC = 4, }
        CUdevice_attribute {
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
            CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH = 95,
            CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
            CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115,
            CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH = 120,
        }
        CUevent_flags {
            CU_EVENT_DEFAULT = 0,
            CU_EVENT_BLOCKING_SYNC = 1,
            CU_EVENT_DISABLE_TIMING = 2,
        }
        CUfunction_attribute {
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
            CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14,
        }
        CUlaunchAttributeID {
            CU_LAUNCH_ATTRIBUTE_IGNORE = 0,
            CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
        }
        CUmemAccess_flags { CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3, }
        CUmemAllocationType { CU_MEM_ALLOCATION_TYPE_INVALID = 0, CU_MEM_ALLOCATION_TYPE_PINNED = 1, }
        CUmemLocationType { CU_MEM_LOCATION_TYPE_INVALID = 0, CU_MEM_LOCATION_TYPE_DEVICE = 1, }
        CUmemPool_attribute {
            CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
            CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5,
        }
        CUmemorytype { CU_MEMORYTYPE_DEVICE = 2, }
        CUpointer_attribute {
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
        }
        CUresult {
            CUDA_ERROR_OUT_OF_MEMORY = 2,
            CUDA_ERROR_NO_DEVICE = 100,
            CUDA_ERROR_NOT_FOUND = 500,
            CUDA_ERROR_NOT_READY = 600,
            CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
        }
        CUstreamCaptureMode { CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1, }
        CUstream_flags {
            CU_STREAM_DEFAULT = 0,
            CU_STREAM_NON_BLOCKING = 1,
        }
        CUtensorMapDataType { CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1, }
        CUtensorMapFloatOOBfill { CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0, }
        CUtensorMapInterleave { CU_TENSOR_MAP_INTERLEAVE_NONE = 0, }
        CUtensorMapL2promotion { CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2, }
        CUtensorMapSwizzle { CU_TENSOR_MAP_SWIZZLE_128B = 3, }
    }
    structs {
        CUDA_KERNEL_NODE_PARAMS {
            func: CUfunction,
            gridDimX: u32, gridDimY: u32, gridDimZ: u32,
            blockDimX: u32, blockDimY: u32, blockDimZ: u32,
            sharedMemBytes: u32,
            kernelParams: *mut *mut std::ffi::c_void,
            ..24
        }
        CUlaunchAttribute { id: CUlaunchAttributeID, value: CUlaunchAttributeValue, }
        #[repr(align(8))]
        CUlaunchAttributeValue { programmaticStreamSerializationAllowed: i32, ..60 }
        CUlaunchConfig {
            gridDimX: u32, gridDimY: u32, gridDimZ: u32,
            blockDimX: u32, blockDimY: u32, blockDimZ: u32,
            sharedMemBytes: u32,
            hStream: CUstream,
            attrs: *mut CUlaunchAttribute,
            numAttrs: u32,
        }
        #[repr(align(64))]
        CUtensorMap { opaque: [u64; 16], }
        CUmemAccessDesc { location: CUmemLocation, flags: CUmemAccess_flags, }
        CUmemLocation { type_: CUmemLocationType, id: i32, }
        #[repr(align(8))]
        CUmemPoolProps { allocType: CUmemAllocationType, handleTypes: u32, location: CUmemLocation, ..72 }
    }
}
