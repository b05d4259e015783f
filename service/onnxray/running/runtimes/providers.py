"""Find and start an execution provider of ONNX Runtime: one that its build has, or a plugin from an extra."""

import ctypes
import os
import platform
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxray.running.runtimes import provider_key
from onnxray.running.runtimes.base import DriverError, RuntimeFailure, not_installed

CPU = "CPUExecutionProvider"
_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_QNN, _WEBGPU = "QNNExecutionProvider", "WebGpuExecutionProvider"
# These compile each partition into one graph. The others report every node as a part of its own.
COMPILING = (_QNN, _TENSORRT, "CoreMLExecutionProvider", "NnapiExecutionProvider")
# Each plugin's module, by its provider's key, which is also its extra's name.
PLUGINS = {"qnn": "onnxruntime_qnn", "webgpu": "onnxruntime_ep_webgpu"}

EMULATED_SOC = "57"  # Snapdragon 8 Gen 3. The emulator has no chip to ask.
_CHROMIUM_FOLDERS = ("/usr/lib/chromium", "/usr/lib64/chromium-browser", "/opt/google/chrome")
_VULKAN_LOADER = "libvulkan.so.1"
_VULKAN_CPU = 4  # VK_PHYSICAL_DEVICE_TYPE_CPU


class Provider:
    """Raises RuntimeFailure if it is not installed, or has no device."""

    def __init__(self, library: Any, wanted: str, options: Mapping[str, str]) -> None:
        self._library = library
        self._options = dict(options)
        self._built_in: list[str] = library.get_available_providers()
        built_in = next((name for name in self._built_in if provider_key(name) == provider_key(wanted)), None)
        plugin = None if built_in else self._import_plugin(wanted)
        self.name: str = plugin.get_ep_name() if plugin else built_in or ""
        self.plugin_version: str | None = None
        self.is_emulated = False
        self.precision: str | None = None  # The type in which it computes float32, if it has no choice.

        if self.name == _QNN:
            self._set_up_qnn(plugin)
        elif self.name == _WEBGPU and sys.platform == "linux":
            self.is_emulated = not _has_vulkan_hardware()
        elif self.name in (_CUDA, _TENSORRT):
            library.preload_dlls()  # Those that pip installs are not on the loader's path.
        self._device = self._register(plugin) if plugin else None

    def open_session(self, model: str | bytes, settings: Any) -> Any:
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self.name == "DmlExecutionProvider":
            settings.enable_mem_pattern = False
        if self._device is not None:
            settings.add_provider_for_devices([self._device], self._options)
            return self._library.InferenceSession(model, settings, enable_fallback=0)
        providers = providers_in_order(self.name, self._options, self._built_in)
        return self._library.InferenceSession(model, settings, providers, enable_fallback=0)

    def _import_plugin(self, wanted: str) -> Any:
        key = provider_key(wanted)
        if key not in PLUGINS:
            raise RuntimeFailure(
                f"This build of ONNX Runtime has no provider {wanted!r}. It has {', '.join(self._built_in)}. "
                "QNN and WebGPU come with the extras [qnn] and [webgpu].",
                "unsupported",
            )
        try:
            return import_module(PLUGINS[key])
        except ModuleNotFoundError as error:
            raise not_installed(wanted, key, error) from None

    def _set_up_qnn(self, plugin: Any) -> None:
        options = self._options
        if not options.keys() & {"backend_path", "backend_type"}:
            options |= {"backend_path": plugin.get_qnn_htp_path()} if plugin else {"backend_type": "htp"}
        # Qualcomm's accelerators come only with Arm processors.
        self.is_emulated = platform.machine() == "x86_64"
        if self.is_emulated and not options.keys() & {"soc_model", "htp_arch"}:
            options["soc_model"] = EMULATED_SOC
        backend = options.get("backend_type") or Path(options["backend_path"]).name
        if "htp" in backend.lower():
            self.precision = "float16"

    def _register(self, plugin: Any) -> Any:
        """Returns the plugin's device: an NPU before a GPU, and that before the CPU."""
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        try:
            self._library.register_execution_provider_library(self.name, plugin.get_library_path())
        except Exception as error:
            raise DriverError(f"{self.name} could not be loaded. {error}") from None
        devices = [each for each in self._library.get_ep_devices() if each.ep_name == self.name]
        if not devices:
            raise DriverError(f"{self.name} finds no device on this machine.")
        device = min(devices, key=lambda each: ("NPU", "GPU", "CPU").index(each.device.type.name))
        self.plugin_version = device.ep_metadata.get("version")
        return device


def providers_in_order(
    name: str, options: dict[str, str], built_in: list[str]
) -> list[tuple[str, dict[str, str]]]:
    """Returns the providers that are offered each node. What TensorRT leaves goes to CUDA, on the same GPU."""
    providers = [(name, options)]
    if name == _TENSORRT and _CUDA in built_in:
        providers.append((_CUDA, {key: value for key, value in options.items() if key == "device_id"}))
    return [*providers, (CPU, {})]


def _has_vulkan_hardware() -> bool:
    """On a machine with no Vulkan device, it chooses Chromium's software one. Raises RuntimeFailure if none."""
    kinds = _vulkan_device_kinds(_VULKAN_LOADER)
    is_chosen = os.environ.keys() & {"VK_ICD_FILENAMES", "VK_DRIVER_FILES"}
    for folder in map(Path, _CHROMIUM_FOLDERS):
        driver = folder / "vk_swiftshader_icd.json"
        if not kinds and driver.exists():
            if not is_chosen:
                os.environ["VK_ICD_FILENAMES"] = str(driver)
            kinds = _vulkan_device_kinds(_VULKAN_LOADER) or _vulkan_device_kinds(str(folder / _VULKAN_LOADER))
    if not kinds:
        raise DriverError(
            "WebGPU finds no Vulkan device. Install your GPU's Vulkan driver, or Chromium, which has a software one."
        )
    return any(kind != _VULKAN_CPU for kind in kinds)


def _vulkan_device_kinds(loader: str) -> list[int]:
    """ONNX Runtime lists a GPU whether or not Vulkan can use it, so Vulkan is asked. The loader stays loaded."""
    try:
        vulkan = ctypes.CDLL(loader)
    except OSError:
        return []
    request, instance = (ctypes.c_uint32 * 16)(1), ctypes.c_void_p()  # An empty VkInstanceCreateInfo.
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    count, devices = ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    has_failed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices) < 0
    kinds = []
    for device in [] if has_failed else devices[: count.value]:
        properties = (ctypes.c_uint32 * 512)()  # VkPhysicalDeviceProperties, whose fifth field is the kind.
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
        kinds.append(properties[4])
    vulkan.vkDestroyInstance(instance, None)
    return kinds
