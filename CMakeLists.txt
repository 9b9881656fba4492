cmake_minimum_required(VERSION 3.18)
project(stoker LANGUAGES CXX)
