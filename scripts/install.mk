# make install [PREFIX=/usr/local] [DESTDIR=], make uninstall with the same settings, and make dist.

PREFIX ?= /usr/local
# Another name for the program, to live beside TinyCC.
PROGRAM ?= tcc
ROOT = $(DESTDIR)$(PREFIX)
EXAMPLES = $(filter-out %_test.py %/__pycache__,$(wildcard examples/*)) testdata/workloads configs
FILL = sed -e 's|@VERSION@|$(VERSION)|' -e 's|@PROGRAM@|$(PROGRAM)|' -e 's|@CUDA_HOME@|$(CUDA_HOME)|'

.PHONY: install uninstall dist
install: all $(RUNTIME_LIBRARIES)
	install -D $(BUILD)/tcc '$(ROOT)/bin/$(PROGRAM)'
	install -D -t '$(ROOT)/libexec/tcc' $(BUILD)/libexec/tcc/run-*
	install -D -m 644 -t '$(ROOT)/lib' $(RUNTIME_LIBRARIES)
	install -D -m 644 -t '$(ROOT)/include/tcc' runtime/include/*
	install -D -m 644 -t '$(ROOT)/include/tcc-host' runtime/host/include/*
	find runtime -type f ! -name '*_test.*' -exec install -D -m 644 {} '$(ROOT)/share/tcc/{}' ';'
	install -d '$(ROOT)/lib/pkgconfig' '$(ROOT)/lib/cmake/tcc' '$(ROOT)/share/man/man1'
	for name in $(patsubst $(BUILD)/lib/lib%.a,%,$(RUNTIME_LIBRARIES)); do \
		$(FILL) scripts/package/$$name.pc.in > '$(ROOT)/lib/pkgconfig/'$$name.pc; done
	$(FILL) scripts/package/tcc-config.cmake.in > '$(ROOT)/lib/cmake/tcc/tcc-config.cmake'
	$(FILL) scripts/package/tcc-config-version.cmake.in > '$(ROOT)/lib/cmake/tcc/tcc-config-version.cmake'
	$(BUILD)/tcc --help | awk -v name=$(PROGRAM) -v version=$(VERSION) -f scripts/package/man.awk \
		> '$(ROOT)/share/man/man1/$(PROGRAM).1'
	$(BUILD)/tcc --emit schema -o '$(ROOT)/share/tcc/graph.schema.json'
	install -D -m 644 -t '$(ROOT)/share/doc/tensorcc' README.md CHANGELOG.md
	find docs $(EXAMPLES) -type f -exec install -D -m 644 {} '$(ROOT)/share/doc/tensorcc/{}' ';'

# TinyCC has a lib/tcc and a share/doc/tcc, so only what is ours alone goes whole.
uninstall:
	cd '$(ROOT)' && rm -rf libexec/tcc include/tcc include/tcc-host share/tcc lib/cmake/tcc share/doc/tensorcc
	cd '$(ROOT)' && rm -f lib/libtccrt.a lib/libtccrt-host.a lib/pkgconfig/tccrt.pc lib/pkgconfig/tccrt-host.pc
	cd '$(ROOT)' && if grep -qs 'tcc compiles a tensor graph' 'bin/$(PROGRAM)'; then rm -f 'bin/$(PROGRAM)' 'share/man/man1/$(PROGRAM).1'; fi

dist:
	@mkdir -p $(BUILD)
	git ls-files -z | tar --null -T - --owner=0 --group=0 --transform 's|^|tcc-$(VERSION)/|S' -czf $(BUILD)/tcc-$(VERSION).tar.gz
