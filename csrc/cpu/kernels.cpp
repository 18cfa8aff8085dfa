// Compiled once for each instruction set, which ISA names.
#include "kernels.h"

#include "composite.h"
#include "conv.h"
#include "copy.h"
#include "crop.h"
#include "fourier.h"
#include "pointwise.h"
#include "prefill.h"
#include "upfirdn.h"
#include "upfirdn_planes.h"

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)

namespace fastfill::ISA {

const Kernels kernels = {
    NAME(ISA),   copy,           join,         pointwise, gate,     epilogue_grad, pixel_dot,
    upfirdn,     upfirdn_planes, demodulation, linear,    convolve, convolve_pair, upconvolve,
    weight_grad, analyse,        synthesise,   crop,      prefill,  composite,
};

}  // namespace fastfill::ISA
