format: jb-book
root: book/index
parts:
  - caption: Start
    chapters:
      - file: book/01_roofline
      - file: labs/01_roofline
  - caption: One TPU core
    chapters:
      - file: book/parts/one_core
      - file: book/02_first_kernel
      - file: labs/02_first_kernel
      - file: book/03_dma_regions
      - file: labs/03_dma_regions
      - file: book/04_pipelining
      - file: labs/04_pipelining
      - file: book/05_matmul
      - file: labs/05_matmul
  - caption: Many chips
    chapters:
      - file: book/parts/many_chips
      - file: book/06_remote_dma
      - file: labs/06_remote_dma
      - file: book/07_hangs_and_races
      - file: labs/07_hangs_and_races
      - file: book/08_flow_ordering
      - file: labs/08_flow_ordering
      - file: book/09_all_reduce
      - file: labs/09_all_reduce
  - caption: FP8
    chapters:
      - file: book/parts/fp8
      - file: book/10_fp8_formats
      - file: labs/10_fp8_formats
      - file: book/11_delayed_scaling
      - file: labs/11_delayed_scaling
      - file: book/12_fp8_training
      - file: labs/12_fp8_training
      - file: book/13_fp8_kernels
      - file: labs/13_fp8_kernels
  - caption: int4
    chapters:
      - file: book/parts/int4
      - file: book/14_int4_gemm
      - file: labs/14_int4_gemm
      - file: book/15_int4_fast_cpu
      - file: labs/15_int4_fast_cpu
      - file: book/16_int4_llm
      - file: labs/16_int4_llm
      - file: book/17_int4_tpu
      - file: labs/17_int4_tpu
      - file: book/18_int4_gpu
      - file: labs/18_int4_gpu
  - caption: Compiler
    chapters:
      - file: book/parts/compiler
      - file: book/19_loop_graphs
      - file: labs/19_loop_graphs
      - file: book/20_compile_backend
      - file: labs/20_compile_backend
  - caption: Capstone
    chapters:
      - file: book/21_sharded_layer
      - file: labs/21_sharded_layer
  - caption: Appendices
    chapters:
      - file: book/appendix/setup
      - file: book/appendix/real_tpu
      - file: book/appendix/model
      - file: book/appendix/benchmarks
      - file: book/appendix/reference
      - file: book/appendix/glossary
      - file: book/appendix/reading
