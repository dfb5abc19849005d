# Builds the examples in C against an installed tcc: for GPUs, or with -DDEVICE=HOST for the host twin.
cmake_minimum_required(VERSION 3.20)
project(host C CXX)
set(GRAPH ../testdata/workloads/llama_mlp.yaml CACHE STRING "The graph to compile")
if(NOT DEVICE)
  enable_language(CUDA)
endif()

find_package(tcc REQUIRED)
tcc_add_graph(llama_mlp ${GRAPH} ${DEVICE} OPTIONS --small)
add_executable(host host.c)
target_link_libraries(host llama_mlp)

tcc_add_graph(block own_kernel.yaml ${DEVICE} SOURCES own_kernel.cu)
add_executable(own_kernel own_kernel_main.c)
target_link_libraries(own_kernel block)
