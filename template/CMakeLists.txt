cmake_minimum_required(VERSION 3.26)
project(my_kernels LANGUAGES CXX)

find_package(archkiln CONFIG REQUIRED)
archkiln_add_module(PACKAGE my_kernels)
