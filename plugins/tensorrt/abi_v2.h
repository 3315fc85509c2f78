#pragma once

// IPluginV2DynamicExt as TensorRT 8.6 lays it out. See abi.h.

#include "tensorrt/abi.h"

namespace nvinfer1 {

inline constexpr int32_t kVersion8 = 8600;
// The top byte of getTensorRTVersion() tells the host which interface a plugin has.
inline constexpr int32_t kDynamicExtTag = 3;

using Desc32 = PluginTensorDesc<int32_t>;
using DynamicDesc32 = DynamicPluginTensorDesc<int32_t>;

// The functions with bodies serve implicit batches, and are never called on a dynamic plugin.
struct IPluginV2 {
  virtual int32_t getTensorRTVersion() const { return kDynamicExtTag << 24 | kVersion8; }
  virtual const char* getPluginType() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual int32_t getNbOutputs() const = 0;
  virtual Dims<int32_t> getStaticOutputDimensions(int32_t, const void*, int32_t) {
    return {-1, {}};
  }
  virtual bool supportsFormat(DataType, TensorFormat) const { return false; }
  virtual void configureWithFormat() {}
  virtual int32_t initialize() = 0;
  virtual void terminate() = 0;
  virtual size_t getStaticWorkspaceSize(int32_t) const { return 0; }
  virtual int32_t enqueueStatic() { return 1; }
  virtual size_t getSerializationSize() const = 0;
  virtual void serialize(void* buffer) const = 0;
  virtual void destroy() = 0;
  virtual IPluginV2* clone() const = 0;
  virtual void setPluginNamespace(const char* name) = 0;
  virtual const char* getPluginNamespace() const = 0;
  virtual ~IPluginV2() = default;
};

struct IPluginV2Ext : IPluginV2 {
  virtual DataType getOutputDataType(int32_t index, const DataType* inputs,
                                     int32_t count) const = 0;
  virtual bool isOutputBroadcastAcrossBatch(int32_t, const bool*, int32_t) const { return false; }
  virtual bool canBroadcastInputAcrossBatch(int32_t) const { return true; }
  virtual void configureStaticPlugin() {}
  virtual void attachToContext(void*, void*, void*) {}
  virtual void detachFromContext() {}
};

struct IPluginV2DynamicExt : IPluginV2Ext {
  virtual DimsExprs<int32_t> getOutputDimensions(int32_t index, const DimsExprs<int32_t>* inputs,
                                                 int32_t count, IExprBuilder<int32_t>& builder) = 0;
  virtual bool supportsFormatCombination(int32_t position, const Desc32* tensors,
                                         int32_t input_count, int32_t output_count) = 0;
  virtual void configurePlugin(const DynamicDesc32* inputs, int32_t input_count,
                               const DynamicDesc32* outputs, int32_t output_count) = 0;
  virtual size_t getWorkspaceSize(const Desc32* inputs, int32_t input_count, const Desc32* outputs,
                                  int32_t output_count) const = 0;
  virtual int32_t enqueue(const Desc32* input_descs, const Desc32* output_descs,
                          const void* const* inputs, void* const* outputs, void* workspace,
                          CUstream_st* stream) = 0;
};

struct IPluginCreator {
  virtual int32_t getTensorRTVersion() const { return kVersion8; }
  virtual const char* getPluginName() const = 0;
  virtual const char* getPluginVersion() const = 0;
  virtual const PluginFieldCollection* getFieldNames() = 0;
  virtual IPluginV2* createPlugin(const char* name, const PluginFieldCollection* fields) = 0;
  virtual IPluginV2* deserializePlugin(const char* name, const void* data, size_t size) = 0;
  virtual void setPluginNamespace(const char* name) = 0;
  virtual const char* getPluginNamespace() const = 0;
  virtual ~IPluginCreator() = default;
};

}  // namespace nvinfer1
