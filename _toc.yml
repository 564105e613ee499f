format: jb-book
root: book/index
parts:
  - caption: One TPU core
    chapters:
      - file: book/03_dma_regions
      - file: labs/03_dma_regions
  - caption: Many chips
    chapters:
      - file: book/08_flow_ordering
      - file: labs/08_flow_ordering
  - caption: FP8
    chapters:
      - file: book/11_delayed_scaling
      - file: labs/11_delayed_scaling
  - caption: int4
    chapters:
      - file: book/14_int4_gemm
      - file: labs/14_int4_gemm
  - caption: Appendices
    chapters:
      - file: book/appendix/setup
      - file: book/appendix/benchmarks
      - file: book/appendix/reference
