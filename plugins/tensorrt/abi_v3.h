#pragma once

// IPluginV3, the same from TensorRT 10.0 on and in TensorRT-RTX. See abi.h.

#include "tensorrt/abi.h"

namespace nvinfer1 {

enum class APILanguage : int32_t { kCPP = 0 };
enum class PluginCapabilityType : int32_t { kCORE = 0, kBUILD = 1, kRUNTIME = 2 };
enum class TensorRTPhase : int32_t { kBUILD = 0, kRUNTIME = 1 };

using Desc64 = PluginTensorDesc<int64_t>;
using DynamicDesc64 = DynamicPluginTensorDesc<int64_t>;

struct InterfaceInfo {
  const char* kind;
  int32_t major, minor;
};

struct IVersionedInterface {
  virtual APILanguage getAPILanguage() const { return APILanguage::kCPP; }
  virtual InterfaceInfo getInterfaceInfo() const = 0;
  virtual ~IVersionedInterface() = default;
};

namespace v_1_0 {

struct IPluginCapability : IVersionedInterface {};
struct IPluginCreatorInterface : IVersionedInterface {};

struct IPluginV3 : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN", 1, 0}; }
  virtual IPluginCapability* getCapabilityInterface(PluginCapabilityType type) = 0;
  virtual IPluginV3* clone() = 0;
};

struct IPluginV3OneCore : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual const char* getPluginName() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual const char* getPluginNamespace() const = 0;
};

struct IPluginV3OneBuild : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t configurePlugin(const DynamicDesc64* inputs, int32_t input_count,
                                  const DynamicDesc64* outputs, int32_t output_count) = 0;
  virtual int32_t getOutputDataTypes(DataType* outputs, int32_t output_count,
                                     const DataType* inputs, int32_t input_count) const = 0;
  virtual int32_t getOutputShapes(const DimsExprs<int64_t>* inputs, int32_t input_count,
                                  const DimsExprs<int64_t>* shape_inputs, int32_t shape_count,
                                  DimsExprs<int64_t>* outputs, int32_t output_count,
                                  IExprBuilder<int64_t>& builder) = 0;
  virtual bool supportsFormatCombination(int32_t position, const DynamicDesc64* tensors,
                                         int32_t input_count, int32_t output_count) = 0;
  virtual int32_t getNbOutputs() const = 0;
  virtual size_t getWorkspaceSize(const DynamicDesc64* inputs, int32_t input_count,
                                  const DynamicDesc64* outputs, int32_t output_count) const = 0;
  virtual int32_t getValidTactics(int32_t*, int32_t) { return 0; }
  virtual int32_t getNbTactics() { return 0; }
  virtual const char* getTimingCacheID() = 0;
  virtual int32_t getFormatCombinationLimit() { return 100; }
  virtual const char* getMetadataString() { return nullptr; }
};

struct IPluginV3OneRuntime : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN_V3ONE_RUNTIME", 1, 0}; }
  virtual int32_t setTactic(int32_t) { return 0; }
  virtual int32_t onShapeChange(const Desc64* inputs, int32_t input_count, const Desc64* outputs,
                                int32_t output_count) = 0;
  virtual int32_t enqueue(const Desc64* input_descs, const Desc64* output_descs,
                          const void* const* inputs, void* const* outputs, void* workspace,
                          CUstream_st* stream) = 0;
  virtual IPluginV3* attachToContext(void* context) = 0;
  virtual const PluginFieldCollection* getFieldsToSerialize() = 0;
};

struct IPluginCreatorV3One : IPluginCreatorInterface {
  InterfaceInfo getInterfaceInfo() const override { return {"PLUGIN CREATOR_V3ONE", 1, 0}; }
  virtual IPluginV3* createPlugin(const char* name, const PluginFieldCollection* fields,
                                  TensorRTPhase phase) = 0;
  virtual const PluginFieldCollection* getFieldNames() = 0;
  virtual const char* getPluginName() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual const char* getPluginNamespace() const = 0;
};

}  // namespace v_1_0
}  // namespace nvinfer1
