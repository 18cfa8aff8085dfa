// Runs a body once for each point of a four-dimensional range. Threads share nothing, so the host can run them in turn.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "kernels.h"

namespace fastfill::cuda {

constexpr int THREADS = 128, MOST_IMAGES = 65535;  // the second is CUDA's limit on a grid's height

// A row of the grid is one image. Neighbouring threads take neighbouring channels or, if `planar`, columns.
struct Range {
    int n, c, h, w;
    bool planar;
    int first_image = 0;

    template <class Body>
    FF_BODY void run(const Body& body, unsigned block_x, unsigned block_y, unsigned thread) const {
        const unsigned index = block_x * THREADS + thread, inner = planar ? w : c, middle = planar ? h : w;
        const int i = index % inner, j = index / inner % middle, k = index / inner / middle;
        if (k < (planar ? c : h)) body(first_image + int(block_y), planar ? j : k, planar ? i : j, planar ? k : i);
    }
};

#ifdef __CUDACC__
const bool ON_HOST = false;

// A grid constant is read in place. A body that refers to its own members would otherwise be copied to local memory.
template <class Body>
__global__ void __launch_bounds__(THREADS) kernel(const Range range, const __grid_constant__ Body body) {
    range.run(body, blockIdx.x, blockIdx.y, threadIdx.x);
}

template <class Body>
void enqueue(dim3 grid, Range range, Body body, Stream stream) {
    void* arguments[] = {&range, &body};
    cudaError_t status = cudaSetDevice(stream.device);  // this module's runtime is not PyTorch's
    if (status == cudaSuccess)
        status =
            cudaLaunchKernel(kernel<Body>, grid, THREADS, arguments, 0, reinterpret_cast<cudaStream_t>(stream.handle));
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#else
const bool ON_HOST = true;

template <class Body>
void enqueue(dim3 grid, Range range, Body body, Stream) {
    if (!grid.x || !grid.y || grid.y > MOST_IMAGES) throw std::logic_error("invalid configuration argument");
    for (unsigned y = 0; y < grid.y; ++y)
        for (unsigned x = 0; x < grid.x; ++x)
            for (unsigned thread = 0; thread < THREADS; ++thread) range.run(body, x, y, thread);
}
#endif

// Calls body(n, y, x, c).
template <class Body>
void launch(Range range, const Body& body, Stream stream) {
    if (double(range.c) * range.h * range.w > 2e9) throw std::overflow_error("an image has too many elements");
    const unsigned blocks = ceil_div(i64(range.c) * range.h * range.w, THREADS);
    for (; range.first_image < range.n; range.first_image += MOST_IMAGES)
        enqueue(dim3(blocks, std::min(range.n - range.first_image, MOST_IMAGES)), range, body, stream);
}

}  // namespace fastfill::cuda
