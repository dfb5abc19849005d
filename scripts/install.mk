# make install [PREFIX=/usr/local] [DESTDIR=], and make dist.

PREFIX ?= /usr/local
# Another name for the program, to live beside TinyCC.
PROGRAM ?= tcc
ROOT = $(DESTDIR)$(PREFIX)
FILL = sed -e 's|@VERSION@|$(VERSION)|' -e 's|@PROGRAM@|$(PROGRAM)|' -e 's|@CUDA_HOME@|$(CUDA_HOME)|'

.PHONY: install dist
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

dist:
	@mkdir -p $(BUILD)
	git ls-files -z | tar --null -T - --owner=0 --group=0 --transform 's|^|tcc-$(VERSION)/|S' -czf $(BUILD)/tcc-$(VERSION).tar.gz
