{# The frame of every C kernel: one call does one task. NAME is replaced when the library is put together. #}
static __attribute__((noinline)) void NAME_task(const int task, vf *restrict scratch
{%- for dtype in kernel.slots %}, {{ dtype.spelling["c element"] }} *restrict b{{ loop.index0 }}{% endfor %}) {
{% block body %}{% endblock %}
}
EXPORT void NAME(void *const *slots, int task, void *scratch) {
  NAME_task(task, scratch{% for dtype in kernel.slots %}, slots[{{ loop.index0 }}]{% endfor %});
}
