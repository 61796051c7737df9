// Saves the file f, and syncs its directory only if it is given an argument.
package main

import (
	"fmt"
	"os"
)

func sync(path string) {
	file, _ := os.Open(path)
	file.Sync()
	file.Close()
}

// The compiler inlines this function.
func publish() { os.Rename("t", "f") }

func main() {
	os.WriteFile("t", []byte("new\n"), 0o644)
	sync("t")
	publish()
	if len(os.Args) > 1 {
		sync(".")
	}
	fmt.Println("saved")
}
