# What `make wheel` builds with, and `make test-wheel` tests with.
channels:
  - conda-forge
dependencies:
  # The glibc of torch's own wheels.
  - sysroot_linux-64=2.28
  # The compiler that the kernels are tuned and measured with.
  - gxx_impl_linux-64=12
  # The first CUDA that knows sm_100 and sm_120. Its runtime works from driver 525, and 13's from 580.
  - cuda-version=12.8
  - cuda-nvcc-impl
  - cuda-cudart-static
  - cuda-cuobjdump
  - binutils
  - cmake
  - ninja
  - python=3.12
  - python-build
  - scikit-build-core
  - auditwheel
  - patchelf
  - bubblewrap
