// Writes Go's own CPU and heap profiles. hoard makes 100 blocks of 64 KiB.
package main

import (
	"os"
	"runtime"
	"runtime/pprof"
)

var blocks [100][]byte

func hoard() {
	for i := range blocks {
		blocks[i] = make([]byte, 1<<16)
	}
}

func work(turns int) (x int) {
	for i := 0; i < turns; i++ {
		x = x*1664525 + 1013904223
	}
	return
}

func cheap() int  { return work(5e7) }
func costly() int { return work(3e8) }

func main() {
	runtime.MemProfileRate = 1
	cpu, _ := os.Create("cpu.pb.gz")
	pprof.StartCPUProfile(cpu)
	cheap()
	costly()
	pprof.StopCPUProfile()
	hoard()
	runtime.GC()
	heap, _ := os.Create("heap.pb.gz")
	pprof.WriteHeapProfile(heap)
}
