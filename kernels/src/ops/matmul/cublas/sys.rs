//! cuBLASLt's types and constants.

hotloop_hl::bindings! {
    like cudarc::cublaslt::sys;
    handles {
        cublasLtHandle_t,
        cublasLtMatmulDesc_t,
        cublasLtMatmulPreference_t,
        cublasLtMatrixLayout_t,
        cudaStream_t,
    }
    aliases {}
    constants {}
    enums {
        cublasComputeType_t {
            CUBLAS_COMPUTE_32F = 68,
            CUBLAS_COMPUTE_32F_FAST_TF32 = 77,
        }
        cublasLtEpilogue_t {
            CUBLASLT_EPILOGUE_DEFAULT = 1,
            CUBLASLT_EPILOGUE_RELU = 2,
            CUBLASLT_EPILOGUE_BIAS = 4,
            CUBLASLT_EPILOGUE_RELU_BIAS = 6,
            CUBLASLT_EPILOGUE_GELU = 32,
            CUBLASLT_EPILOGUE_GELU_BIAS = 36,
            CUBLASLT_EPILOGUE_GELU_AUX = 160,
            CUBLASLT_EPILOGUE_GELU_AUX_BIAS = 164,
        }
        cublasLtMatmulDescAttributes_t {
            CUBLASLT_MATMUL_DESC_TRANSA = 3,
            CUBLASLT_MATMUL_DESC_TRANSB = 4,
            CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
            CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
            CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER = 11,
            CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD = 12,
            CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = 17,
            CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = 18,
            CUBLASLT_MATMUL_DESC_FAST_ACCUM = 25,
        }
        cublasLtMatmulPreferenceAttributes_t {
            CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
        }
        cublasLtMatrixLayoutAttribute_t {
            CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5,
            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6,
        }
        cublasLtReductionScheme_t { CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2, }
        cublasStatus_t { CUBLAS_STATUS_NOT_SUPPORTED = 15, }
        cudaDataType_t {
            CUDA_R_16F = 2,
            CUDA_R_16BF = 14,
            CUDA_R_32F = 0,
            CUDA_R_8F_E4M3 = 28,
            CUDA_R_8F_E5M2 = 29,
        }
    }
    structs {
        cublasLtMatmulAlgo_t { data: [u64; 8], }
        cublasLtMatmulHeuristicResult_t { algo: cublasLtMatmulAlgo_t, workspaceSize: usize, ..24 }
    }
}
