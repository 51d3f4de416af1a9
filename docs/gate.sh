#!/bin/sh
# Converts a model, and fails unless its casts, coverage and error are within bounds.
# Usage: gate.sh MODEL INPUTS OUTPUT
set -eu
model=$1 inputs=$2 output=$3

ampify convert "$model" -o "$output" --level "${LEVEL:-O1}" --force
ampify inspect "$output" --format markdown \
    --max-casts "${MAX_CASTS:-10}" --min-coverage "${MIN_COVERAGE:-0.9}" > comment.md
ampify verify "$model" "$output" --inputs "$inputs" --tolerance "${TOLERANCE:-1e-2}"
